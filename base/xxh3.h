/* XXH3 with the widest vectors that the processor has, for builds of libxxhash that are held to
 * SSE2, such as conda-forge's. CMake then defines OWN_XXH3_DISPATCH, and compiles the code in
 * xxHash's header once more for each instruction set. */
#ifndef BASE_XXH3_H
#define BASE_XXH3_H

#include <stddef.h>
#include <stdint.h>

/* xxHash's own type has another name wherever its code is inlined. */
struct xxh3_halves {
    uint64_t low, high;
};

struct xxh3_halves xxh3_avx2(const void *bytes, size_t size);
struct xxh3_halves xxh3_avx512(const void *bytes, size_t size);

#endif
