/* Attaching files to a checkpoint that a job names by a ref of its run. */
#include "engine/run/resolve.h"

int ckpt_run_attach(ckpt_op **op, ckpt_run *run, const char *ref, const char *path,
                    const char *name)
{
    REQUIRE(op);
    *op = NULL;
    TRY(run_check_sees(run));
    char *address = run_disk_address(run, ref);
    int rc = address ? ckpt_store_attach(op, run->store, address, path, name) : CKPT_ENOMEM;
    mem_free(address);
    return rc;
}
