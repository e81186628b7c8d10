/* Listing and fetching the PyTorch files of weights that are read in place. */
#include "engine/store/store.h"
#include "engine/weights/pytorch_scan.h"
#include "engine/weights/weights.h"

#include <chunkpoint/bindings.h>

struct fetch_job {
    ckpt_weights *weights;
    struct pytorch_file *file;
};

int ckpt_weights_pickles(ckpt_table **table, ckpt_weights *weights)
{
    REQUIRE(table);
    *table = NULL;
    REQUIRE(weights);
    TRY(fork_check(weights->owner));
    pthread_mutex_lock(&weights->fetch_lock);
    int rc = pytorch_scan_table(table, &weights->scan);
    pthread_mutex_unlock(&weights->fetch_lock);
    return rc;
}

static int fetch(ckpt_op *op, void *arg)
{
    struct fetch_job *job = arg;
    struct meter *meter = op_meter(op);
    pthread_mutex_lock(&job->weights->fetch_lock);
    int rc = pytorch_scan_fetch(
        job->file, &(struct source_meter){&meter->done_bytes, &meter->total_bytes, &meter->cancel});
    pthread_mutex_unlock(&job->weights->fetch_lock);
    return rc;
}

static void free_job(void *arg)
{
    struct fetch_job *job = arg;
    ckpt_weights_close(job->weights);
    mem_free(job);
}

int ckpt_weights_fetch(ckpt_op **op, ckpt_weights *weights, size_t row)
{
    REQUIRE(op);
    *op = NULL;
    REQUIRE(weights);
    TRY(fork_check(weights->owner));
    if (row >= weights->scan.pickles.count)
        return fail(CKPT_EINVAL, "%s has no PyTorch file number %zu", weights->address, row);
    struct fetch_job *job = mem_alloc(1, sizeof *job);
    if (!job)
        return CKPT_ENOMEM;
    weights->references++;
    *job = (struct fetch_job){weights, &weights->scan.pickles.items[row]};
    return op_start(op, fetch, free_job, job);
}
