/* Results that a job adds to a checkpoint after its save: metrics and attachments. */
#include "engine/ops/choice.h"

int ckpt_run_set_metrics(ckpt_run *run, const char *ref, const ckpt_metric *metrics, size_t count)
{
    TRY(run_check_sees(run));
    char *address = run_address(run, ref);
    int rc = address ? ckpt_store_set_metrics(run->store, address, metrics, count) : CKPT_ENOMEM;
    mem_free(address);
    if (rc == CKPT_OK)
        mirror_wake(run->copy);
    return rc;
}

int ckpt_run_attach(ckpt_op **op, ckpt_run *run, const char *ref, const char *path,
                    const char *name)
{
    REQUIRE(op);
    *op = NULL;
    TRY(run_check_sees(run));
    char *address = run_address(run, ref);
    int rc = address ? ckpt_store_attach(op, run->store, address, path, name) : CKPT_ENOMEM;
    mem_free(address);
    return rc;
}
