/* The values are ranked by their counts, and each tier takes the next ranks. So only the tiers'
 * widths are open, and those are few enough to try them all. */
#include "engine/chunk/tier_choice.h"

#include "base/memory.h"

#include <stdlib.h>

enum {
    RANKS = TIERS_MOST * ((1 << TIER_MOST_BITS) - 1)
};

/* The time that a tier spends on a byte, as the bits that it must save to be worth that. */
static const float WORK_BITS = 0.15F;

struct ranking {
    uint8_t values[RANKS];
    unsigned left[RANKS + 1]; /* the sampled bytes of this rank or a later one */
};

/* Of values that are equally rare, those nearest to the commonest come first. That is where the
 * exponents lie that the sample has missed. */
static void rank_values(struct ranking *ranking, const struct sample *sample)
{
    int commonest = 0;
    for (int value = 1; value < 256; value++)
        commonest = sample->counts[value] > sample->counts[commonest] ? value : commonest;
    int32_t keys[256];
    for (int value = 0; value < 256; value++)
        keys[value] = sample->counts[value] << 16 | (255 - abs(value - commonest)) << 8 | value;
    ranking->left[0] = sample->total;
    for (size_t rank = 0; rank < RANKS; rank++) {
        int32_t top = 0;
        for (size_t value = 0; value < 256; value++)
            top = keys[value] > top ? keys[value] : top;
        ranking->values[rank] = (uint8_t)top;
        ranking->left[rank + 1] = ranking->left[rank] - (unsigned)(top >> 16);
        keys[top & 255] = 0;
    }
}

static bool can_share_a_tier(const uint8_t *values, size_t count)
{
    unsigned seen = 0;
    for (size_t i = 0; i < count; i++)
        seen |= 1U << (values[i] & 15);
    return (size_t)__builtin_popcount(seen) == count;
}

struct choice {
    float cost;
    uint8_t widths[TIERS_MOST]; /* 0 after the last */
};

/* NOLINTNEXTLINE(misc-no-recursion): it goes TIERS_MOST deep. */
static struct choice cheapest_from(const struct ranking *ranking, size_t rank, unsigned depth)
{
    float left = (float)ranking->left[rank];
    struct choice best = {.cost = 8 * left};
    for (unsigned bits = 1; bits <= TIER_MOST_BITS && depth < TIERS_MOST && left > 0; bits++) {
        size_t count = (1U << bits) - 1;
        if (!can_share_a_tier(ranking->values + rank, count))
            break;
        struct choice tried = cheapest_from(ranking, rank + count, depth + 1);
        tried.cost += ((float)bits + WORK_BITS) * left;
        tried.widths[depth] = (uint8_t)bits;
        best = tried.cost < best.cost ? tried : best;
    }
    return best;
}

float tiers_choose(struct plane_form *form, const struct sample *sample)
{
    struct ranking ranking;
    rank_values(&ranking, sample);
    struct choice choice = cheapest_from(&ranking, 0, 0);
    *form = (struct plane_form){0};
    size_t rank = 0, bits = 0;
    while (form->depth < TIERS_MOST && choice.widths[form->depth] > 0) {
        struct tier *tier = &form->tiers[form->depth];
        tier->bits = choice.widths[form->depth++];
        bits += (size_t)tier->bits * ranking.left[rank];
        for (unsigned code = 1; code < 1U << tier->bits; code++)
            tier->values[code] = ranking.values[rank++];
    }
    return (float)(bits + 8 * (size_t)ranking.left[rank]) / (float)sample->total;
}
