/* The encoding of the layout blob. */
#include "engine/formats/layout.h"
#include "tests/support/scratch.h"

Test(layout, comes_back_whole_and_is_refused_when_cut_short)
{
    const char *json = "{\"w\":{\"dtype\":\"U8\",\"shape\":[2],\"data_offsets\":[0,2]}}";
    struct layout_shard shard = {.path = "unet/a", .json = json, .json_size = strlen(json)};
    struct weight_set set = {"unet/", "unet/index", "{}", 2, &shard, 1};
    const char *script = "run.sh";
    struct layout written = {.sets = {&set, 1, 1}, .executables = {&script, 1, 1}}, read = {0};
    struct buffer encoded = {0};
    expect_ok(layout_encode(&encoded, &written));
    for (size_t size = 0; size < encoded.size; size++) {
        expect_error(layout_decode(&read, encoded.data, size), CKPT_ECORRUPT, "malformed");
        layout_free(&read);
    }
    expect_ok(layout_decode(&read, encoded.data, encoded.size));
    cr_assert_str_eq(read.executables.items[0], script);
    cr_assert_str_eq(read.sets.items[0].prefix, "unet/");
    cr_assert_str_eq(read.sets.items[0].shards[0].header.tensors.items[0].name, "w");
    layout_free(&read);
    buffer_free(&encoded);
}
