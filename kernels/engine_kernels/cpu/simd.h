/* Vectors of float32 for any CPU, and the element type of one build: bfloat16 with -DBF16, else float32. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

/* A block of BLOCK_ROWS x BLOCK_COLS vectors, with its operands, fills the register file. */
#if defined(__AVX512F__)
enum { LANES = 16, BLOCK_COLS = 4 };
#elif defined(__AVX2__)
enum { LANES = 8, BLOCK_COLS = 2 };
#else
enum { LANES = 4, BLOCK_COLS = 2 };
#endif
enum { BLOCK_ROWS = 6 };

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIVIDE_UP(n, step) (((n) + (step) - 1) / (step))
#define ROUND_UP(n, step) (DIVIDE_UP(n, step) * (step))
#define LOG2_E 1.44269504f
#define LN_2 0.693147181f

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t mask __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(mask where, vec a, vec b) { return (vec)((where & (mask)a) | (~where & (mask)b)); }

INLINE mask lane_indices(void) {
    static const int32_t indices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const mask *)indices;
}

INLINE vec larger(vec a, vec b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE float largest_lane(vec x) {
#if defined(__AVX512F__)
    return _mm512_reduce_max_ps(x);
#else
    float largest = x[0];
    for (int i = 1; i < LANES; i++) largest = MAX(largest, x[i]);
    return largest;
#endif
}

INLINE float sum_lanes(vec x) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += x[i];
    return sum;
}

/* 2^x for x < 127, as exact as the element type. Tiny results become 0, since subnormals are slow. */
INLINE vec exp2_vec(vec x) {
#ifdef __AVX512F__
    vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
    const float rounder = 0x1.8p23f + 127; /* leaves round(x) + the exponent bias in the low bits */
    vec rounded = x + rounder;
    vec fraction = x - (rounded - rounder);
#endif
#ifdef BF16
    vec series = splat(9.61812911e-3f);
#else
    vec series = (1.54035304e-4f * fraction + 1.33335581e-3f) * fraction + 9.61812911e-3f;
#endif
    series = (((series * fraction + 5.55041087e-2f) * fraction + 2.40226507e-1f) * fraction + LN_2) * fraction + 1;
#ifdef __AVX512F__
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-80), _CMP_NLT_UQ), series, x - fraction);
#else
    return choose(x < -80, splat(0), series * (vec)((bits)rounded << 23));
#endif
}

/* The same for a weight that is then rounded to the element type. For bfloat16, an error of 9e-5 is too small to show. */
INLINE vec exp2_weight(vec x) {
#ifdef BF16
    vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); /* scalef also rounds x down */
    vec series = ((7.706834e-2f * fraction + 2.2764358e-1f) * fraction + 6.951171e-1f) * fraction + 1;
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-80), _CMP_NLT_UQ), series, x);
#else
    return exp2_vec(x);
#endif
}

INLINE vec sigmoid(vec x) { return 1 / (1 + exp2_vec(-larger(splat(-80), x * LOG2_E))); }

/* A lane of a dot product holds PACK neighbouring elements. `dot` adds a's first PACK times each lane of b. */
#ifdef BF16
typedef uint16_t elem;
enum { PACK = 2 };

INLINE vec dot(vec sum, const elem *a, vec b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_epi32(*(const int32_t *)a), (__m512bh)b);
}
INLINE vec add_squares(vec sum, vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)b, (__m512bh)b); }
INLINE vec load(const elem *from) {
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from)), 16);
}
INLINE void store(elem *to, vec x) { _mm256_storeu_si256((__m256i *)to, (__m256i)_mm512_cvtneps_pbh(x)); }
INLINE void store_two(elem *to, vec a, vec b) { _mm512_storeu_si512(to, (__m512i)_mm512_cvtne2ps_pbh(b, a)); }
#else
typedef float elem;
enum { PACK = 1 };

INLINE vec dot(vec sum, const elem *a, vec b) { return sum + *a * b; }
INLINE vec add_squares(vec sum, vec b) { return sum + b * b; }
INLINE vec load(const elem *from) { return *(const vec *)from; }
INLINE void store(elem *to, vec x) { *(vec *)to = x; }
INLINE void store_two(elem *to, vec a, vec b) { store(to, a), store(to + LANES, b); }
#endif

/* The same for the end of a row, where only `left` elements remain. Missing lanes read as 0. */
INLINE vec load_upto(const elem *from, int64_t left) {
    if (left >= LANES) return load(from);
    elem some[LANES] = {0};
    return load(memcpy(some, from, left * sizeof(elem)));
}
INLINE void store_upto(elem *to, vec x, int64_t left) {
    if (left >= LANES) return store(to, x);
    elem some[LANES];
    store(some, x);
    memcpy(to, some, left * sizeof(elem));
}
INLINE vec load_floats_upto(const float *from, int64_t left) {
    if (left >= LANES) return *(const vec *)from;
    vec x = {0};
    memcpy(&x, from, left * sizeof(float));
    return x;
}
INLINE void store_floats_upto(float *to, vec x, int64_t left) {
    if (left >= LANES) *(vec *)to = x;
    else memcpy(to, &x, left * sizeof(float));
}
