#include "base/xxh3.h"

#ifdef OWN_XXH3_DISPATCH
#include <xxhash.h>

/* The name under which other builds of libxxhash export the same thing. */
XXH128_hash_t XXH3_128bits_dispatch(const void *bytes, size_t size);

XXH128_hash_t XXH3_128bits_dispatch(const void *bytes, size_t size)
{
    if (!__builtin_cpu_supports("avx2"))
        return XXH3_128bits(bytes, size);
    struct xxh3_halves hash =
        __builtin_cpu_supports("avx512f") ? xxh3_avx512(bytes, size) : xxh3_avx2(bytes, size);
    return (XXH128_hash_t){.low64 = hash.low, .high64 = hash.high};
}
#endif
