/* The bytes that the ranks save. */
#ifndef TESTS_SIMULATION_SHARE_H
#define TESTS_SIMULATION_SHARE_H

#include "tests/simulation/request.h"

/* For the start of a seed. The frozen tensor is always large enough to be reused. In some seeds the
 * weights are too, and there is an optimizer that shares the frozen tensor's pack. In a few, the
 * frozen tensor is longer than a chunk, so ranks share its writing, and saves reuse a part of it.
 */
void share_choose_sizes(void);

/* In some seeds the stores take deltas, and variants then differ in few elements. */
bool share_has_deltas(void);

struct variants any_variants(void);

enum {
    WEIGHTS = 1 << 0,   /* a range of them */
    FROZEN = 1 << 1,    /* every rank holds it */
    OPTIMIZER = 1 << 2, /* likewise */
    CURSOR = 1 << 3     /* each rank has its own */
};

unsigned share_parts_of(struct variants bytes);

/* What a resume can ask for, since every checkpoint of the seed has it. */
unsigned share_common_parts(void);

/* One rank's share of a checkpoint. */
struct share {
    uint32_t rank;
    unsigned parts[4];
    ckpt_piece pieces[4];
    size_t count;
};

void share_init(struct share *own, unsigned parts, uint32_t rank, uint32_t world_size);
void share_free(struct share *own); /* spoils its bytes first, as training would */
void share_fill(struct share *own, struct variants bytes);
void share_check(const struct share *loaded, struct variants bytes);

#endif
