/* Cleanup deletes by key, so a key parses only if the library would have written exactly that. */
#include "engine/object/ids.h"
#include "tests/support/scratch.h"

Test(ids, keys_parse_back)
{
    struct pack_id pack = {{{0xab}}, UINT32_MAX, 7};
    struct save_object object = key_parse_save_object(key_of_pack(pack).text);
    cr_assert(object.kind == SAVE_PACK && pack_id_compare(&object.pack, &pack) == 0);
    object = key_parse_save_object(key_of_part(pack.save, 12).text);
    cr_assert(object.kind == SAVE_PART && object.pack.rank == 12);
    object = key_parse_save_object(key_of_heartbeat(pack.save, INT64_MAX).text);
    cr_assert(object.kind == SAVE_HEARTBEAT && object.wall_ms == INT64_MAX);
    cr_assert_eq(key_parse_save_object(key_of_root(pack.save).text).kind, SAVE_ROOT);
    cr_assert_str_eq(key_of_record(12034).text, "log/00000001/20/34");
    cr_assert_eq(key_record_number("log/00000001/20/34"), 12034);
    cr_assert_eq(key_snapshot_number(key_of_snapshot(128).text), 128);
}

Test(ids, keys_that_only_look_like_ours_are_foreign)
{
    const char *names[] = {"",        "root.bak", "pack-0",          "pack-0-01", "pack-0-1.tmp",
                           "part-+1", "part-",    "part-4294967296", "sub/root"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        cr_assert_eq(key_parse_save_object(key_in_save((struct uid){{1}}, names[i]).text).kind,
                     SAVE_FOREIGN, "%s", names[i]);
    cr_assert_eq(key_parse_save_object("saves/01/root").kind, SAVE_FOREIGN);
    cr_assert_eq(key_record_number("log/12/034"), 0);
    cr_assert_eq(key_record_number("log/00000001/20/34~"), 0);
    cr_assert_eq(key_snapshot_number("snapshots/128"), 0);
}
