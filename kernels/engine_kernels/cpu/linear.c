/* out = x weight' + bias. The weight is whole panels of outputs, each [depth / PACK][PANEL][PACK], padded with 0.
 * Its elements have `weight_size` bytes: those of `elem`, or 2 for bfloat16 in a float32 build. */
#include "multiply.h"

/* A task's rows of x, at one step of depth, stay in the L2 cache while its panels pass. */
enum { TASK_ROWS = 16 * BLOCK_ROWS, TASK_COLUMNS = 128, DEPTH_STEP = 768, WIDENED_DEPTH_STEP = 288 };
enum { CACHE_LINE = 64 };

const int64_t panel = PANEL, pack = PACK;

/* A bfloat16 is the upper half of a float32. */
INLINE const elem *widened(float *restrict to, const char *restrict from, int64_t count) {
    for (int64_t i = 0; i < count; i += PANEL) {
        for (int line = 0; line < 2 * PANEL; line += CACHE_LINE) __builtin_prefetch(from + 2 * i + STREAM_AHEAD + line);
        for (int j = 0; j < PANEL; j++) ((uint32_t *)to)[i + j] = (uint32_t)((const uint16_t *)from)[i + j] << 16;
    }
    return (const elem *)to;
}

/* One task: the first TASK_ROWS of the `rows` that remain, and up to `width` columns from `left` on. */
static void run_task(elem *out, const elem *x, const char *weight, int64_t weight_size, const float *bias, int64_t rows,
                     int64_t columns, int64_t depth, int64_t left, int64_t width) {
    static const float whole[BLOCK_ROWS] = {1, 1, 1, 1, 1, 1};
    int64_t count = MIN(TASK_ROWS, rows), end = MIN(width, columns - left);
    int widens = weight_size < (int64_t)sizeof(elem), step = widens ? WIDENED_DEPTH_STEP : DEPTH_STEP;
    /* While the blocks of rows pass one part of a panel, each of them fetches its share of the next part. */
    int64_t blocks = DIVIDE_UP(count, BLOCK_ROWS);
    int64_t share = blocks > 1 ? MIN(CACHE_LINE, DIVIDE_UP(PANEL * PACK * weight_size, blocks)) : 0;
    const char *panels = weight + left * depth * weight_size;
    _Alignas(64) float sums[TASK_ROWS][TASK_COLUMNS], wide[WIDENED_DEPTH_STEP * PANEL];
    for (int64_t k = 0; k < depth; k += step)
        for (int64_t c = 0; c < end; c += PANEL) {
            int64_t part_depth = MIN(step, depth - k);
            const char *stored = panels + (c * depth + k * PANEL) * weight_size;
            const char *next = c + PANEL < end ? stored + PANEL * depth * weight_size : panels + (k + step) * PANEL * weight_size;
            const elem *part = widens ? widened(wide, stored, part_depth * PANEL) : (const elem *)stored;
            Prefetch later = {next, share, widens ? 0 : STREAM_AHEAD};
            for (int64_t r = 0; r < count; r += BLOCK_ROWS, later.from += part_depth / PACK * share)
                multiply(MIN(BLOCK_ROWS, count - r), BLOCK_COLS, x + r * depth + k, depth, part, part_depth,
                         sums[r] + c, TASK_COLUMNS, k ? whole : NULL, later);
        }
    for (int64_t r = 0; r < count; r++)
        for (int64_t c = 0; c < end; c += LANES) {
            vec sum = *(vec *)(sums[r] + c);
            if (bias) sum += load_floats_upto(bias + left + c, end - c);
            store_upto(out + r * columns + left + c, sum, end - c);
        }
}

/* Group g has the next counts[g] rows of x, and its own weight and bias, which follow those of group g - 1. */
void grouped_linear(elem *out, const elem *x, const char *weight, int64_t weight_size, const float *bias,
                    const int64_t *counts, int64_t groups, int64_t columns, int64_t depth, int64_t threads) {
    int64_t first_row[groups + 1], first_tile[groups + 1]; /* a tile is TASK_ROWS rows of one group */
    first_row[0] = first_tile[0] = 0;
    for (int64_t g = 0; g < groups; g++) {
        first_row[g + 1] = first_row[g] + counts[g];
        first_tile[g + 1] = first_tile[g] + DIVIDE_UP(counts[g], TASK_ROWS);
    }
    /* A few rows wait on memory, so their tasks are as small as can be. */
    int64_t width = first_row[groups] > TASK_ROWS ? TASK_COLUMNS : PANEL, across = DIVIDE_UP(columns, width);
    /* A thread takes small tasks in runs, which stream their weights from memory, and large ones singly. */
    int64_t tasks = first_tile[groups] * across, run = width == PANEL ? DIVIDE_UP(tasks, 4 * threads) : 1;
#pragma omp parallel for schedule(dynamic, MAX(run, 1)) num_threads(threads)
    for (int64_t task = 0; task < tasks; task++) {
        int64_t tile = task / across, g = 0;
        while (first_tile[g + 1] <= tile) g++;
        int64_t top = first_row[g] + (tile - first_tile[g]) * TASK_ROWS;
        run_task(out + top * columns, x + top * depth, weight + g * ROUND_UP(columns, PANEL) * depth * weight_size,
                 weight_size, bias ? bias + g * columns : NULL, first_row[g + 1] - top, columns, depth,
                 task % across * width, width);
    }
}

void linear(elem *out, const elem *x, const char *weight, int64_t weight_size, const float *bias, int64_t rows,
            int64_t columns, int64_t depth, int64_t threads) {
    grouped_linear(out, x, weight, weight_size, bias, &rows, 1, columns, depth, threads);
}
