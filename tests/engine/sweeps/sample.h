/* The small checkpoints that the sweeps save, and the folders that hold them. A checkpoint's bytes,
 * metric and metadata follow from its step. All are of the run "run". */
#ifndef TESTS_ENGINE_SWEEPS_SAMPLE_H
#define TESTS_ENGINE_SWEEPS_SAMPLE_H

#include "tests/support/ranks.h"

enum {
    SAMPLE_PIECES = 3,
    SAMPLE_LAST_STEP = 9
};

/* Set by CHUNKPOINT_THOROUGH in the environment: the sweeps take no short cuts. */
extern bool sweep_is_thorough;

/* A sanitized build tries one fault in this many. The plain one tries them all. */
extern unsigned sweep_stride;

/* For each suite's `.init`. */
void sample_init(void);

/* From now on, whether "w" changes in few bytes, and sample_open asks for deltas. */
void sample_use_deltas(bool uses);

/* "w", which differs at each step, then two that never do: a frozen tensor and a blob. */
const ckpt_piece *sample_pieces(int64_t step);

/* Submits a captured save. With a communicator, each rank has a share of "w". */
int sample_submit(ckpt_op **op, ckpt_run *run, int64_t step, const ckpt_comm *comm);
int sample_save(ckpt_run *run, int64_t step);

/* These give the library's status, or SAMPLE_WRONG if it succeeded with the wrong data. A resume
 * leaves out the blob, so that the next save can find that only through the catalog. */
#define SAMPLE_WRONG (-1)
int sample_load(ckpt_store *store, const char *address, int64_t step);
int sample_resume(int64_t *step, ckpt_run *run); /* 0 after a fresh start */
int sample_check_info(const ckpt_info *info);

int sample_open(ckpt_store **store, const char *address, unsigned flags);

/* Replaces the folder `to` by a copy of `from`, or by nothing if that is absent. */
void sample_copy_store(const char *from, const char *to);

/* Has the catalog in a folder pass for untouched, as it would after rot. Otherwise it would be
 * checked whole before its first use. */
void sample_vouch_for_catalog(const char *folder);

#endif
