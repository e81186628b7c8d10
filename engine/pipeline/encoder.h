/* The encoders of a save: they hash each chunk, and hand those that are new to the packer. */
#ifndef ENGINE_PIPELINE_ENCODER_H
#define ENGINE_PIPELINE_ENCODER_H

#include "engine/pipeline/stage.h"
#include "engine/pipeline/twins.h"

struct encoder {
    struct plan *plan;
    struct stage *stage; /* NULL to read the caller's memory directly */
    struct dedup *dedup;
    struct packer *packer;
    struct workspace *workspace;
    struct meter *meter;
    bool compress, makes_deltas;
    bool crosses_trust; /* the bytes come from elsewhere, or go to a remote store */
    const char *run;

    struct twins twins; /* encoder_run's own */
};

/* Deals with every chunk of the plan, on the workspace's threads, and finishes the packer.
 * Afterwards every chunk is in one of this save's packs, or in an older one that may be reused. */
int encoder_run(struct encoder *encoder);

#endif
