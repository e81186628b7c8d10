/* The life of a ckpt_import, whether it is of one checkpoint or of a run. */
#include "engine/import/import.h"
#include "engine/store/store.h"

int import_hand_over(ckpt_import **out, ckpt_import *import, int status)
{
    if (status == CKPT_OK) {
        *out = import;
        return CKPT_OK;
    }
    struct failure kept = {0};
    failure_keep(&kept, status);
    import->free(import);
    return failure_raise(&kept);
}

static void keep_job(void *arg)
{
    (void)arg;
}

int ckpt_import_look(ckpt_op **op, ckpt_import *import)
{
    REQUIRE(op);
    *op = NULL;
    REQUIRE(import);
    if (import->has_looked)
        return fail(CKPT_EINVAL, "the import has looked at its source already");
    import->has_looked = true;
    return op_start(op, import->look, keep_job, import);
}

unsigned ckpt_import_has_pickles(const ckpt_import *import)
{
    return import && import->has_pickles;
}

int ckpt_import_submit(ckpt_op **op, ckpt_import *import)
{
    if (op)
        *op = NULL;
    else
        ckpt_import_discard(import);
    REQUIRE(op);
    REQUIRE(import);
    return op_start(op, import->run, import->free, import);
}

void ckpt_import_discard(ckpt_import *import)
{
    if (import)
        import->free(import);
}
