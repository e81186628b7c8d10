#include "base/xxh3.h"

#ifdef OWN_XXH3_DISPATCH
#define XXH_INLINE_ALL
#include <xxhash.h>

struct xxh3_halves xxh3_avx512(const void *bytes, size_t size)
{
    XXH128_hash_t hash = XXH3_128bits(bytes, size);
    return (struct xxh3_halves){hash.low64, hash.high64};
}
#endif
