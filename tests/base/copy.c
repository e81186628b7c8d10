/* Bulk copies, against memcpy. */
#include "base/copy.h"

#include <criterion/criterion.h>
#include <string.h>

enum {
    ROOM = 70000
};

Test(copy, every_size_and_alignment_copies_its_own_bytes_and_no_others)
{
    static const size_t sizes[] = {0, 1, 16383, 16384, 16385, 18431, 18432, 65536, 65599};
    static unsigned char from[ROOM], to[ROOM], expected[ROOM];
    for (size_t i = 0; i < ROOM; i++)
        from[i] = (unsigned char)(1 + i % 251);
    for (size_t s = 0; s < sizeof sizes / sizeof *sizes; s++) {
        for (size_t skew = 0; skew <= 64; skew++) {
            memset(to, 0, ROOM);
            memset(expected, 0, ROOM);
            copy_bulk(to + skew, from + skew * 7 % 64, sizes[s]);
            memcpy(expected + skew, from + skew * 7 % 64, sizes[s]);
            cr_assert(memcmp(to, expected, ROOM) == 0, "%zu bytes at %zu", sizes[s], skew);
        }
    }
}
