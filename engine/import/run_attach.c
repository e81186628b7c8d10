/* Attaching files to a checkpoint that a job names by a ref of its run. */
#include "engine/run/resolve.h"

int ckpt_run_attach(ckpt_op **op, ckpt_run *run, const char *ref, const char *path,
                    const char *name)
{
    REQUIRE(op);
    *op = NULL;
    TRY(run_check_sees(run));
    char *address = run_disk_address(run, ref);
    ckpt_store *store;
    int rc = run_store_to_edit(&store, run, address);
    if (rc == CKPT_OK)
        rc = ckpt_store_attach(op, store, address, path, name);
    mem_free(address);
    return rc;
}
