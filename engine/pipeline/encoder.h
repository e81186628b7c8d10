/* The encoders of a save: they hash each chunk, and hand those that are new to the packer. */
#ifndef ENGINE_PIPELINE_ENCODER_H
#define ENGINE_PIPELINE_ENCODER_H

#include "engine/pipeline/packer.h"
#include "engine/pipeline/stage.h"

struct encoder {
    struct plan *work;
    struct stage *ring; /* NULL to read the caller's memory directly */
    struct dedup *finder;
    struct packer *packs;
    struct workspace *space;
    struct meter *progress;
    bool compress;
    const char *run;
};

/* Deals with every cut of the plan, on the workspace's threads, and finishes the packer. Afterwards
 * every chunk is in one of this save's packs, or in an older one that may be reused. */
int encoder_run(struct encoder *job);

#endif
