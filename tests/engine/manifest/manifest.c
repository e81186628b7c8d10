/* Manifests are untrusted: one whose checksum is right may still say anything. */
#include "engine/manifest/assemble.h"
#include "engine/pipeline/plan.h"
#include "tests/support/fixture.h"

static const struct uid save = {{1}};
static const struct description said = {
    .run = "run",
    .summary = {.base_run = "", .attachment = "", .step = 3, .world_size = 1},
    .metadata = "{}"};

/* Two tensors that are cut into the same two boxes, and a blob. */
static struct buffer make_part(void)
{
    struct plan plan = {0};
    ckpt_piece piece = fixture_tensor("", 16, 1);
    piece.ndim = 2;
    piece.shape = (const int64_t[]){4, 4};
    piece.extent = (const int64_t[]){4, 2};
    for (int64_t i = 0; i < 4; i++) {
        piece.name = i < 2 ? "a" : "b";
        piece.offset = (const int64_t[]){0, i % 2 * 2};
        expect_ok(plan_add(&plan, &piece, 0));
    }
    piece = fixture_tensor("c", 5, 1);
    piece.kind = CKPT_BLOB;
    expect_ok(plan_add(&plan, &piece, 0));
    expect_ok(plan_cut(&plan));
    VEC_EACH (planned, &plan.chunks) {
        planned->chunk->stored_size = planned->chunk->raw_size;
        planned->chunk->pack = (struct pack_ref){.id.save = save, .size = 1000};
    }
    struct part part = {.save = save, .step = 3, .world_size = 1};
    struct buffer object = {0};
    expect_ok(plan_list(&part, &plan));
    expect_ok(part_encode(&object, &part));
    plan_free(&plan);
    return object;
}

static struct buffer make_root(void)
{
    struct buffer listed = make_part(), object = {0};
    struct assembly assembly;
    expect_ok(assembly_begin(&assembly, save, &said, 1));
    expect_ok(assembly_add(&assembly, 0, &listed));
    expect_ok(assembly_finish(&assembly));
    expect_ok(root_encode(&object, &assembly.root));
    assembly_free(&assembly);
    buffer_free(&listed);
    return object;
}

static int check_root(const struct buffer *object)
{
    struct root root;
    TRY(root_decode(&root, object));
    for (const struct root_entry *entry = root.entries; entry < root.entries + root.entry_count;
         entry++) {
        uint64_t covered = 0;
        for (size_t i = 0; i < entry->tile_count; i++) {
            const struct tile *where = &entry->tiles[i];
            cr_assert(where->rank < root.part_count);
            cr_assert(region_end(&entry->entry, &where->region) <= entry->entry.size);
            covered += where->region.size;
        }
        cr_assert_eq(covered, entry->entry.size);
    }
    root_free(&root);
    return CKPT_OK;
}

static int check_part(const struct buffer *object)
{
    struct part part;
    TRY(part_decode(&part, object));
    for (const struct stored_piece *piece = part.pieces; piece < part.pieces + part.piece_count;
         piece++) {
        uint64_t covered = 0;
        for (const struct chunk *chunk = piece->chunks; chunk < piece->chunks + piece->chunk_count;
             chunk++) {
            cr_assert((uint64_t)chunk->offset + chunk->stored_size <= chunk->pack.size);
            covered += chunk->raw_size;
        }
        cr_assert_eq(covered, piece->region.size);
        cr_assert(region_end(&piece->entry, &piece->region) <= piece->entry.size);
    }
    part_free(&part);
    return CKPT_OK;
}

static void mutate(struct buffer good, int (*check)(const struct buffer *))
{
    expect_ok(check(&good));
    uint64_t seed = 1;
    size_t body = good.size - sizeof(struct checksum), refused = 0;
    struct buffer object = {0};
    for (unsigned round = 0; round < 20000; round++) {
        object.size = 0;
        buffer_put(&object, good.data, round < body - 8 ? 8 + round : body);
        for (unsigned changes = round < body ? 0 : 1 + round % 3; changes > 0; changes--)
            object.data[8 + fixture_random(&seed) % (body - 8)] =
                (uint8_t)(fixture_random(&seed) % (round % 2 ? 256 : 6));
        expect_ok(envelope_seal(&object));
        int rc = check(&object);
        cr_assert(rc == CKPT_ECORRUPT || (rc == CKPT_OK && object.size == good.size));
        refused += rc != CKPT_OK;
    }
    cr_assert(refused > 5000 && refused < 20000);
    buffer_free(&object);
    buffer_free(&good);
}

Test(manifest, a_changed_root_is_refused_or_still_covers_each_entry)
{
    mutate(make_root(), check_root);
}

Test(manifest, a_changed_part_is_refused_or_still_stays_within_its_packs)
{
    mutate(make_part(), check_part);
}

static int check_description(struct description changed)
{
    struct buffer object = {0};
    expect_ok(root_encode(&object, &(struct root){.description = changed}));
    int rc = check_root(&object);
    buffer_free(&object);
    return rc;
}

static const char *name_of_size(size_t size)
{
    return memset(fixture_alloc(size + 1), 'a', size);
}

Test(manifest, a_root_whose_labels_no_save_could_have_is_refused)
{
    const char *names[] = {name_of_size(CKPT_MAX_LABEL_BYTES),
                           name_of_size(CKPT_MAX_LABEL_BYTES + 1), "\xff"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        struct description changed[] = {said, said, said, said, said};
        changed[0].run = changed[1].summary.attachment = changed[2].summary.base_run = names[i];
        changed[2].summary.base = save;
        changed[3].tags = (struct label_list){.items = &names[i], .count = 1};
        changed[4].summary.metrics = (struct metric_set){&(ckpt_metric){.name = names[i]}, 1};
        for (size_t j = 0; j < COUNT_OF(changed); j++)
            cr_assert_eq(check_description(changed[j]), i == 0 ? CKPT_OK : CKPT_ECORRUPT);
    }
}

static int check_names(const char *piece_name, const char *replica_name)
{
    struct stored_piece empty = {
        .entry = {.name = piece_name, .dtype = CKPT_U8, .ndim = 1, .shape = (const int64_t[]){0}}};
    struct replica replica = {.name = replica_name};
    struct part part = {
        .pieces = &empty, .piece_count = 1, .replicas = &replica, .replica_count = 1};
    struct buffer object = {0};
    expect_ok(part_encode(&object, &part));
    int rc = check_part(&object);
    buffer_free(&object);
    return rc;
}

Test(manifest, a_part_whose_names_no_save_could_have_is_refused)
{
    const char *longest = name_of_size(CKPT_MAX_NAME_BYTES);
    const char *too_long = name_of_size(CKPT_MAX_NAME_BYTES + 1);
    expect_ok(check_names(longest, longest));
    expect_ok(check_names("a", "a file's may be any bytes: \xff"));
    cr_assert_eq(check_names(too_long, "a"), CKPT_ECORRUPT);
    cr_assert_eq(check_names("\xff", "a"), CKPT_ECORRUPT);
    cr_assert_eq(check_names("a", too_long), CKPT_ECORRUPT);
}

Test(manifest, entries_that_are_tiled_alike_share_their_tiles)
{
    struct buffer object = make_root();
    struct root top;
    expect_ok(root_decode(&top, &object));
    cr_assert_eq(root_find(&top, CKPT_TENSOR, "a", CKPT_SHARED)->tiles,
                 root_find(&top, CKPT_TENSOR, "b", CKPT_SHARED)->tiles);
    cr_assert_eq(top.description.summary.logical_bytes, 16 + 16 + 5);
    cr_assert_eq(top.description.summary.new_bytes, 1000);
    root_free(&top);
    buffer_free(&object);
}

Test(manifest, an_object_of_another_kind_or_a_newer_format_is_told_apart)
{
    struct buffer object = make_root();
    expect_error(check_part(&object), CKPT_ECORRUPT, "another kind");
    object.data[6]++;
    expect_error(check_root(&object), CKPT_ECORRUPT, "checksum");
    object.size -= sizeof(struct checksum);
    expect_ok(envelope_seal(&object));
    expect_error(check_root(&object), CKPT_EVERSION, "upgrade");
    buffer_free(&object);
}
