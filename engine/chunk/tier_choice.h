/* Choosing a plane's tiers from a sample of it. */
#ifndef ENGINE_CHUNK_TIER_CHOICE_H
#define ENGINE_CHUNK_TIER_CHOICE_H

#include "engine/chunk/sample.h"
#include "engine/chunk/tiered.h"

/* Fills in the form, which is plain if no tier would pay. Returns the bits that it should take for
 * each byte. */
float tiers_choose(struct plane_form *form, const struct sample *sample);

#endif
