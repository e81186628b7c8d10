/* Jobs whose ranks are threads, and whose nodes are folders.
 *
 *     cluster_run((struct job){"aabb", train, .last = 3});
 *
 * Each letter is a rank and names its disk. Faults strike the mirror, unless some letter is a
 * capital: then they strike that disk alone. */
#ifndef TESTS_ENGINE_NODES_CLUSTER_H
#define TESTS_ENGINE_NODES_CLUSTER_H

#include "tests/support/ranks.h"
#include "tests/support/upkeep.h"

enum {
    WEIGHT_BYTES = 1200 << 10, /* sharded, and new at each step */
    FROZEN_BYTES = 800 << 10,  /* sharded, and always the same */
    COMMON_BYTES = 1100 << 10, /* on every rank, and new at each step */
    STATE_BYTES = WEIGHT_BYTES + FROZEN_BYTES + COMMON_BYTES
};

struct rank;

struct job {
    const char *disks;
    void (*body)(struct rank *rank);
    int64_t last;     /* the step that `train` goes to */
    int64_t resumes;  /* the step that it must resume from; 0 for a fresh start */
    const char *name; /* of its run, if that is not "run" */
    ckpt_run_options options;
    int64_t timeout_ms;
    bool lacks_mirror, lacks_exchange, is_read_only, has_deltas;
    /* If `refusal` is not CKPT_OK, opening the run must fail so, with these words. */
    int refusal;
    const char *words;
};

struct rank {
    const struct job *job;
    const ckpt_comm *real;
    ckpt_comm comm;
    bool is_cut_off; /* from the others, for the engine */
    ckpt_store *disk, *mirror;
    ckpt_run *run;
};

void cluster_run(struct job job);

/* These make the ranks wait for each other. The second lets rank 0 do something meanwhile. */
void cluster_meet(struct rank *rank);
#define ON_RANK_0(rank, ...)          \
    do {                              \
        cluster_meet(rank);           \
        if ((rank)->comm.rank == 0) { \
            __VA_ARGS__;              \
        }                             \
        cluster_meet(rank);           \
    } while (0)

/* Leaves the run without another word to the others, as a job that is killed does. */
void cluster_die(struct rank *rank);

struct state_pieces {
    ckpt_piece pieces[3];
};

struct state_pieces cluster_state(const struct rank *rank, int64_t step);
int cluster_submit(ckpt_op **op, struct rank *rank, int64_t step);
int cluster_save(struct rank *rank, int64_t step, ckpt_save_options options);
int cluster_save_loss(struct rank *rank, int64_t step, double loss);
int cluster_await_mirror(struct rank *rank);

/* Checks the bytes, and sets `*step`, to 0 after a fresh start. */
int cluster_resume(int64_t *step, struct rank *rank, const char *ref);
void cluster_expect_resume(struct rank *rank, const char *ref, int64_t step);

/* A body: resumes, and saves each step up to the job's last. */
void train(struct rank *rank);

/* For use between jobs, or by one rank. The caller closes a store. */
ckpt_store *cluster_disk(char disk);
const char *disk_steps(char disk);
const char *mirror_steps(void);
const char *listed_steps(struct rank *rank);
void disk_wipe(char disk);
void expect_in_mirror(const char *address, int64_t step);
int disk_drain(const char **report, char disk); /* action, step */

#endif
