/* A tile of query rows with their running softmax, and how it takes in keys.
 *
 * While a page is in the CPU's cache, each block of rows runs over it. Keys, then head dimensions, lie across the
 * vector lanes, so a single decode row fills them as well as a prefill chunk does. Scores are kept in units of log 2.
 */
#pragma once
#include "pages.h"

typedef struct { /* mirrored by _Attention in backend.py */
    const elem *q, *keys, *values;
    const int32_t *page_table, *tiles, *lo, *hi;
    const float *slopes, *query_positions, *key_positions; /* NULL where Alibi has none */
    elem *out;
    float *lse;
    int64_t tile_count, table_stride, key_position_stride, heads, kv_heads, head_dim, threads;
    float scale, softcap;           /* softcap is 0 for none */
    const int32_t *blocks, *counts; /* a BlockList; query_block is 0 for none */
    int64_t list_heads, list_width, query_block, key_block;
} Attention;

typedef struct { /* `count` rows of one request. Row n is head first_head + n % group of token n / group. */
    int64_t request, kv_head, first_head, group, first_row, list;
    int count;
} Task;

typedef struct { /* a query row and its running softmax */
    vec sums;
    float max, slope, position;
    float norm; /* of the scaled query; only under ALiBi */
    int32_t lo, hi;
} Row;

typedef struct { /* a task's working memory */
    Row *rows;
    elem *q;    /* [rows][width] */
    float *out; /* [rows][width], not yet divided by the sums */
} Tile;

typedef struct Keys { /* keys in one head of a page */
    const elem *keys, *values;
    const float *positions; /* of each slot; NULL if a key's position is its index */
    int first, end;         /* the keys lie in [first, end) */
    /* A page of the cache holds all of them, key j in slot j % PAGE, and they start and end with a panel.
     * A gathered page holds `count` of them, and has each slot's index. */
    const int32_t *indices;
    int count;
    const struct Keys *later; /* as many others, to fetch meanwhile; NULL to fetch what follows in memory */
} Keys;

/* Applies the scale, soft cap, ALiBi and bounds to a row's scores for the slots [from, to). */
INLINE void adjust_scores(const Attention *a, const Row *row, const Keys *page, float *scores, int from, int to) {
    const int32_t *indices = page->indices;
    int base = page->first / PAGE * PAGE, positioned = indices ? page->count : row->hi - base;
    for (int j = from; j < to; j += LANES) {
        vec score = *(vec *)(scores + j) * a->scale;
        if (a->softcap) score = a->softcap * (2 * sigmoid(score * (2 / a->softcap)) - 1);
        mask key = indices ? *(const mask *)(indices + j) : lane_indices() + (base + j);
        if (a->slopes && j < positioned) {
            vec position = page->positions ? load_floats_upto(page->positions + j, positioned - j)
                                           : __builtin_convertvector(key, vec);
            score -= row->slope * (row->position - position);
        }
        *(vec *)(scores + j) = choose((key >= row->lo) & (key < row->hi), score * LOG2_E, splat(-INFINITY));
    }
}

/* Turns scores * scale into weights. Returns the factor that brings the row's earlier output to the new maximum. */
INLINE float update_softmax(Row *row, const float *scores, float scale, elem *weights, int from, int to) {
    vec even = splat(-INFINITY), odd = even;
    for (int j = from; j < to; j += 2 * LANES) {
        even = larger(even, *(const vec *)(scores + j));
        odd = larger(odd, *(const vec *)(scores + j + LANES));
    }
    float largest = largest_lane(larger(even, odd)) * scale, keep = 1;
    if (largest > row->max) {
        keep = exp2_vec(splat(row->max - largest))[0];
        row->max = largest;
    }
    vec sums = row->sums * keep, shift = splat(row->max == -INFINITY ? 0 : row->max);
    for (int j = from; j < to; j += 2 * LANES) {
        even = exp2_weight(*(const vec *)(scores + j) * scale - shift);
        odd = exp2_weight(*(const vec *)(scores + j + LANES) * scale - shift);
        sums += even + odd;
        store_two(weights + j, even, odd);
    }
    row->sums = sums;
    return keep;
}

/* The smallest run of keys that holds all that the rows see; *lo >= *hi if they see none. */
INLINE void visible_keys(const Row *rows, int count, int *lo, int *hi) {
    *lo = INT32_MAX, *hi = 0;
    for (int r = 0; r < count; r++)
        if (rows[r].lo < rows[r].hi) *lo = MIN(*lo, rows[r].lo), *hi = MAX(*hi, rows[r].hi);
}

INLINE Prefetch fetching(const elem *later, const elem *now) { return (Prefetch){.ahead = (intptr_t)later - (intptr_t)now}; }

/* Folds the keys into a block of at most BLOCK_ROWS rows. */
static void fold_into_block(const Attention *a, Tile block, int count, const Keys *page) {
    int lo, hi, base = page->first / PAGE * PAGE;
    visible_keys(block.rows, count, &lo, &hi);
    lo = MAX(lo, page->first), hi = MIN(hi, page->end);
    if (lo >= hi) return;
    /* From keys to slots. */
    lo = page->indices ? 0 : lo - base, hi = page->indices ? page->count : hi - base;
    int64_t width = ROUND_UP(a->head_dim, HEAD_ALIGN);
    int from = lo / PANEL * PANEL, to = ROUND_UP(hi, PANEL);
    int first = page->indices ? page->first : base + from, end = page->indices ? page->end : base + to;
    int only_scaled = !a->softcap && !a->slopes && (!page->indices || hi == to);
    _Alignas(64) float scores[BLOCK_ROWS][PAGE], keep[BLOCK_ROWS];
    _Alignas(64) elem weights[BLOCK_ROWS][PAGE];
    const elem *keys = page->keys, *values = page->values;
    const Keys *later = page->later;
    int slot = page->first % PAGE, later_slot = later ? later->first % PAGE : 0;

    Prefetch fetch = NO_PREFETCH;
    if (later) fetch = fetching(later->keys + key_offset(later_slot, 0, width), keys + key_offset(slot, 0, width));
    for (int j = from; j < to; j += PANEL)
        multiply(count, BLOCK_COLS, block.q, width, keys + key_offset(j, 0, width), width, scores[0] + j, PAGE, NULL, fetch);
    for (int r = 0; r < count; r++) {
        Row *row = block.rows + r;
        int plain = only_scaled && row->lo <= first && row->hi >= end;
        if (!plain) adjust_scores(a, row, page, scores[r], from, to);
        keep[r] = update_softmax(row, scores[r], plain ? a->scale * LOG2_E : 1, weights[r], from, to);
    }
    lo = lo / PACK * PACK;
    for (int64_t dim = 0; dim < width; dim += PANEL) {
        if (later)
            fetch = fetching(later->values + value_offset(later_slot, dim, width), values + value_offset(slot, dim, width));
        multiply(count, MIN(PANEL, width - dim) / LANES, weights[0] + lo, PAGE, values + value_offset(lo, dim, width),
                 hi - lo, block.out + dim, width, keep, fetch);
    }
}

INLINE void fold_keys(const Attention *a, Tile tile, int count, const Keys *page) {
    int64_t width = ROUND_UP(a->head_dim, HEAD_ALIGN);
    for (int r = 0; r < count; r += BLOCK_ROWS)
        fold_into_block(a, (Tile){tile.rows + r, tile.q + r * width, tile.out + r * width}, MIN(BLOCK_ROWS, count - r), page);
}

/* The task's keys [first, end), which lie in one page of the cache. */
INLINE Keys cached_keys(const Attention *a, Task task, int first, int end) {
    int64_t page = a->page_table[task.request * a->table_stride + first / PAGE];
    int64_t offset = head_offset(page, task.kv_head, a->kv_heads, ROUND_UP(a->head_dim, HEAD_ALIGN));
    const float *positions = a->key_positions;
    if (positions) positions += task.request * a->key_position_stride + first / PAGE * PAGE;
    return (Keys){a->keys + offset, a->values + offset, positions, first, end};
}

/* Where row r of a task lies in q, out and lse, counted in heads. */
INLINE int64_t head_index(const Attention *a, Task task, int r) {
    int64_t row = task.first_row + r;
    return row / task.group * a->heads + task.first_head + row % task.group;
}

static void start_tile(const Attention *a, Tile tile, Task task) {
    int64_t width = ROUND_UP(a->head_dim, HEAD_ALIGN);
    memset(tile.q, 0, task.count * width * sizeof(elem));
    memset(tile.out, 0, task.count * width * sizeof(float));
    for (int r = 0; r < task.count; r++) {
        int64_t index = head_index(a, task, r), token = index / a->heads;
        elem *q = memcpy(tile.q + r * width, a->q + index * a->head_dim, a->head_dim * sizeof(elem));
        tile.rows[r] = (Row){.max = -INFINITY, .lo = a->lo[token], .hi = a->hi[token]};
        if (a->slopes) {
            vec squares = splat(0);
            for (int64_t dim = 0; dim < width; dim += LANES) squares += load(q + dim) * load(q + dim);
            tile.rows[r].norm = sqrtf(sum_lanes(squares)) * fabsf(a->scale);
            tile.rows[r].slope = a->slopes[task.request * a->heads + index % a->heads];
            tile.rows[r].position = a->query_positions[token];
        }
    }
}

/* Merges the parts of a tile by their maxima, and writes out and lse. */
static void finish_tile(const Attention *a, const Tile *parts, int splits, Task task) {
    int64_t width = ROUND_UP(a->head_dim, HEAD_ALIGN);
    for (int r = 0; r < task.count; r++) {
        float max = -INFINITY, total = 0, shares[splits];
        for (int s = 0; s < splits; s++) max = MAX(max, parts[s].rows[r].max);
        for (int s = 0; s < splits; s++) {
            shares[s] = parts[s].rows[r].max == max ? 1 : exp2f(parts[s].rows[r].max - max);
            total += shares[s] * sum_lanes(parts[s].rows[r].sums);
        }
        int64_t index = head_index(a, task, r);
        a->lse[index] = max * LN_2 + logf(total);
        for (int64_t dim = 0; dim < a->head_dim; dim += LANES) {
            vec sum = splat(0);
            for (int s = 0; s < splits; s++) sum += shares[s] * *(vec *)(parts[s].out + r * width + dim);
            store_upto(a->out + index * a->head_dim + dim, total == 0 ? splat(0) : sum / total, a->head_dim - dim);
        }
    }
}
