/* The digest of a base that is a file or folder, as an operation. */
#include "base/table.h"
#include "engine/store/op.h"
#include "engine/store/store.h"
#include "engine/weights/digest.h"

static int report_digest(ckpt_op *op, void *path)
{
    static const char *const columns[] = {"sha256"};
    char text[DIGEST_TEXT_SIZE];
    ckpt_table *report;
    TRY(digest_weights(text, path, &op_meter(op)->cancel));
    TRY(op_new_report(&report, op, columns, COUNT_OF(columns)));
    table_add_text(report, text);
    return table_status(report);
}

int ckpt_weights_digest(ckpt_op **op, const char *path)
{
    REQUIRE(op);
    *op = NULL;
    REQUIRE(path);
    char *kept = mem_strdup(path);
    return kept ? op_start(op, report_digest, mem_free, kept) : CKPT_ENOMEM;
}
