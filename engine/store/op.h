/* The handle of work that runs on a thread of its own: wait, cancel, progress, error, report. */
#ifndef ENGINE_STORE_OP_H
#define ENGINE_STORE_OP_H

#include "backends/storage.h"
#include "engine/pipeline/meter.h"

#include <chunkpoint/chunkpoint.h>

/* Runs `work(op, arg)` on a new thread, then `release(arg)`, and only then lets waiters see the
 * result. If this fails, it has released `arg` already. */
int op_start(ckpt_op **out, int (*work)(ckpt_op *op, void *arg), void (*release)(void *arg),
             void *arg);

/* A handle for work that other processes do, whose result arrives through op_conclude. */
int op_stand_in(ckpt_op **out);
void op_conclude(ckpt_op *op, int status, const char *id);

/* As op_start, for work that is only this process's share: waiters see what op_conclude says. */
int op_start_share(ckpt_op **out, int (*work)(ckpt_op *op, void *arg), void (*release)(void *arg),
                   void *arg);

/* As op_join and op_result, but for the work alone. */
bool op_join_work(ckpt_op *op, int64_t timeout_ms);
int op_work_result(ckpt_op *op);

/* For the work: its counters and cancel flag. */
struct meter *op_meter(ckpt_op *op);

/* For the work: starts the report that the handle owns, and gives it for filling. */
int op_new_report(ckpt_table **report, ckpt_op *op, const char *const *columns, size_t count);
void op_set_id(ckpt_op *op, const char *id);

/* Another reference to the handle, which op_release drops without waiting. */
ckpt_op *op_retain(ckpt_op *op);
void op_release(ckpt_op *op);

/* For work that uses none of the caller's memory: ckpt_op_close no longer waits for it, and waiters
 * give up on it if a call to `storage`, which the work keeps open, gets stuck. It is then canceled,
 * and reads as failed while its thread lives on. */
void op_detach(ckpt_op *op, struct storage *storage);
bool op_is_stuck(ckpt_op *op);

/* Waits like ckpt_op_wait, and says whether the work has ended or been given up on. */
bool op_join(ckpt_op *op, int64_t timeout_ms);

/* The failure of ended work, unless a wait has returned it already and it is not stuck. */
int op_take_unseen(ckpt_op *op);

/* The result of ended work, without counting as a wait. */
int op_result(ckpt_op *op);

/* The caller has been told of its failure in another way. Returns whether it had been before. */
bool op_mark_seen(ckpt_op *op);

#endif
