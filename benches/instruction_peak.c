/* A loop of nothing but the multiply-add instruction that the kernels of this build use. */
#include "../kernels/engine_kernels/cpu/simd.h"

enum { CHAINS = 12 }; /* enough independent sums to hide the instruction's latency, and few enough for 16 registers */

/* Returns the floating-point operations done. `out` takes a float, so that the loop is not optimised away. */
int64_t multiply_adds(float *out, const elem *factor, int64_t rounds, int64_t threads) {
    float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
    {
        vec sums[CHAINS], other = splat(*out);
        for (int i = 0; i < CHAINS; i++) sums[i] = splat(i);
        for (int64_t round = 0; round < rounds; round++) {
#ifdef __AVX2__
            __asm__("" : "+v"(other)); /* or the product would be taken out of the loop */
#endif
#pragma GCC unroll 12
            for (int i = 0; i < CHAINS; i++) sums[i] = dot(sums[i], factor, other);
        }
        for (int i = 0; i < CHAINS; i++) total += sum_lanes(sums[i]);
    }
    *out = total;
    return 2 * LANES * PACK * CHAINS * rounds * threads;
}
