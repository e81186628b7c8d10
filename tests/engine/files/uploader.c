/* What an export to objects refuses before it sends a byte. */
#include "engine/files/uploader.h"
#include "tests/support/scratch.h"

Test(uploader, takes_2000_uploads_of_up_to_1_3_tb)
{
    const uint64_t largest = (uint64_t)STORAGE_UPLOAD_MOST_PARTS * 128 * MIB - 1;
    struct storage *io;
    struct uploader *uploads;
    struct pending_object *object;
    expect_ok(storage_open(&io, scratch_path("objects"), 1000));
    expect_ok(uploader_new(&uploads, io, NULL));
    expect_error(uploader_add(&object, uploads, "k", largest + 1), CKPT_ELIMIT, "1.3 TB");
    for (int i = 0; i < 2000; i++)
        expect_ok(uploader_add(&object, uploads, "k", i ? MIB + 1 : largest));
    expect_error(uploader_add(&object, uploads, "k", MIB + 1), CKPT_ELIMIT, "2000 uploads");
    expect_ok(uploader_add(&object, uploads, "small", MIB));
    uploader_free(uploads);
    storage_close(io);
}
