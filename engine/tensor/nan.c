/* In most dtypes a NaN is whatever has a magnitude above some pattern. Adding what that pattern
 * lacks of all ones then carries into the sign bit, so one loop over 64-bit words serves them all.
 */
#include "engine/tensor/nan.h"

#include "base/memory.h"

#include <string.h>

struct nan_test {
    uint64_t signs, addends; /* in every element of a word */
    uint8_t only;            /* or else the one byte that is NaN */
};

static const struct nan_test tests[] = {
    [CKPT_F16] = {0x8000800080008000, 0x03ff03ff03ff03ff, 0},
    [CKPT_BF16] = {0x8000800080008000, 0x007f007f007f007f, 0},
    [CKPT_F32] = {0x8000000080000000, 0x007fffff007fffff, 0},
    [CKPT_C64] = {0x8000000080000000, 0x007fffff007fffff, 0},
    [CKPT_F64] = {0x8000000000000000, 0x000fffffffffffff, 0},
    [CKPT_C128] = {0x8000000000000000, 0x000fffffffffffff, 0},
    [CKPT_F8_E4M3] = {0x8080808080808080, 0x0101010101010101, 0},
    [CKPT_F8_E5M2] = {0x8080808080808080, 0x0303030303030303, 0},
    [CKPT_F8_E8M0] = {.only = 0xff},
    [CKPT_F8_E4M3FNUZ] = {.only = 0x80},
    [CKPT_F8_E5M2FNUZ] = {.only = 0x80}};

bool dtype_has_nan(ckpt_dtype dtype)
{
    return (size_t)dtype < COUNT_OF(tests) && (tests[dtype].signs || tests[dtype].only);
}

enum {
    BLOCK_BYTES = 1 << 10
};

/* A fixed length has the compiler use the widest vectors of the function that this goes into. The
 * last blocks go first, as the likeliest to be in the cache still. */
static inline __attribute__((always_inline)) uint64_t
carry_blocks(const struct nan_test *test, const uint8_t *bytes, size_t blocks)
{
    typedef uint64_t word __attribute__((aligned(1), may_alias));
    uint64_t carries[8] = {0}, magnitudes = ~test->signs, addends = test->addends;
    while (blocks-- > 0) {
        const word *words = (const word *)(bytes + blocks * BLOCK_BYTES);
        for (size_t i = 0; i < BLOCK_BYTES / sizeof(word); i += COUNT_OF(carries))
            for (size_t lane = 0; lane < COUNT_OF(carries); lane++)
                carries[lane] |= (words[i + lane] & magnitudes) + addends;
    }
    uint64_t all = 0;
    for (size_t lane = 0; lane < COUNT_OF(carries); lane++)
        all |= carries[lane];
    return all;
}

#ifdef __x86_64__
__attribute__((target("avx512f"))) static uint64_t carry_avx512(const struct nan_test *test,
                                                                const uint8_t *bytes, size_t blocks)
{
    return carry_blocks(test, bytes, blocks);
}

__attribute__((target("avx2"))) static uint64_t carry_avx2(const struct nan_test *test,
                                                           const uint8_t *bytes, size_t blocks)
{
    return carry_blocks(test, bytes, blocks);
}
#endif

static uint64_t carry(const struct nan_test *test, const uint8_t *bytes, size_t blocks)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f"))
        return carry_avx512(test, bytes, blocks);
    if (__builtin_cpu_supports("avx2"))
        return carry_avx2(test, bytes, blocks);
#endif
    return carry_blocks(test, bytes, blocks);
}

bool nan_find(ckpt_dtype dtype, const uint8_t *bytes, size_t size)
{
    if (!dtype_has_nan(dtype))
        return false;
    const struct nan_test *test = &tests[dtype];
    if (test->only)
        return memchr(bytes, test->only, size) != NULL;
    uint8_t rest[BLOCK_BYTES] = {0};
    memcpy(rest, bytes + size - size % BLOCK_BYTES, size % BLOCK_BYTES);
    return (carry(test, bytes, size / BLOCK_BYTES) | carry(test, rest, 1)) & test->signs;
}
