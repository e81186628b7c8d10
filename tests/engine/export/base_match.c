/* Finding frozen tensors among a base's entries. */
#include "tests/support/fixture.h"

#include <chunkpoint/bindings.h>
#include <stdio.h>

#define PAIR "'dtype': 'F32', 'shape': [2]"

/* `notes` has single quotes, and each of `names` is a pair of floats. The result has a line
 * "NAME=ENTRY" for each row, with the mismatch after it. */
static int find(char found[static 1000], const char *notes, const char *names, unsigned depth)
{
    static const int64_t pair[] = {2};
    char *json = strcpy(fixture_alloc(strlen(notes) + 1), notes);
    for (char *at = json; (at = strchr(at, '\''));)
        *at = '"';
    ckpt_entry held[8];
    size_t count = 0;
    char *rest = strcpy(fixture_alloc(strlen(names) + 1), names);
    while (rest)
        held[count++] =
            (ckpt_entry){strsep(&rest, " "), CKPT_TENSOR, CKPT_F32, 1, CKPT_SHARED, pair, 0};
    ckpt_table *table;
    int rc = ckpt_base_find(&table, json, held, count, depth);
    *found = '\0';
    for (size_t row = 0; rc == CKPT_OK && row < ckpt_table_rows(table); row++) {
        const char *mismatch = ckpt_table_get(table, row, 2)->text;
        snprintf(found + strlen(found), 1000 - strlen(found), "%s=%s%s\n",
                 ckpt_table_get(table, row, 0)->text, ckpt_table_get(table, row, 1)->text,
                 mismatch ? mismatch : "");
    }
    ckpt_table_free(table);
    return rc;
}

static void expect_found(const char *notes, const char *names, unsigned depth, const char *expected)
{
    char found[1000];
    expect_ok(find(found, notes, names, depth));
    cr_assert_str_eq(found, expected);
}

Test(base_match, the_prefix_that_explains_most_counts_for_all_and_a_tie_is_refused)
{
    const char *notes = "{'frozen': {'model.': {'a': {" PAIR "}, 'b': {" PAIR "}}}}";
    expect_found(notes, "ema.a net.a net.b", 0, "model.a=net.a\nmodel.b=net.b\n");
    expect_found(notes, "ema.a model.a a", 0, "model.a=model.a\n");
    expect_found(notes, "ema.a a", 0, "model.a=a\n");
    expect_found(notes, "subnet/a theta", 0, "model.a=subnet/a\n");
    char found[1000];
    expect_error(find(found, notes, "ema.a net.a", 0), CKPT_EINVAL, "under 'ema.' or under 'net.'");
}

Test(base_match, a_base_has_the_names_without_the_wrappers_of_adapters)
{
    expect_found("{'frozen': {'': {'base_model.model.q.base_layer.w': {" PAIR "},"
                 "'base_model.model.head.original_module.w': {" PAIR "},"
                 "'base_model.model.my_base_layer.w': {" PAIR "}}}}",
                 "q.w head.w my_w", 0,
                 "base_model.model.q.base_layer.w=q.w\n"
                 "base_model.model.head.original_module.w=head.w\n");
}

Test(base_match, a_tensor_may_be_renamed_tied_or_cut_into_parts_on_disk)
{
    expect_found("{'models': {'m.llm.': {'trunk': 'body.', 'weights': {'model': {"
                 "'body.second': ['fused', 2, [2]], 'body.first': ['fused', 0, [2]],"
                 "'body.old': 'new'}}}},"
                 "'frozen': {'m.': {'llm.fused': {'dtype': 'BF16', 'shape': [2, 2]},"
                 "'llm.new': {" PAIR "}, 'llm.head': {" PAIR ", 'tied': ['llm.new']}}}}",
                 "first second old", 0,
                 "m.llm.fused=first\nm.llm.fused=second\nm.llm.new=old\nm.llm.head=old\n");
}

Test(base_match, a_part_of_a_module_is_taken_for_the_base_only_where_values_are_compared)
{
    expect_found("{'frozen': {'': {'net.a': {" PAIR "}}}}", "a", 0, "");
    expect_found("{'frozen': {'': {'net.a': {" PAIR ", 'checksum': ''}}}}", "a", 0, "net.a=a\n");
}

Test(base_match, what_a_save_has_noted_is_not_searched_for)
{
    const char *notes = "{'frozen': {'': {'a': {" PAIR ", 'base': {'depth': 1, 'names': ['y.a']}},"
                        "'b': {" PAIR ", 'base': false}}}}";
    expect_found(notes, "a b x.a y.a", 0, "");
    expect_found(notes, "a b x.a y.a", 1, "a=y.a\n");
}

Test(base_match, another_shape_or_sort_of_number_is_a_mismatch)
{
    expect_found(
        "{'frozen': {'': {'a': {'dtype': 'F32', 'shape': [3]},"
        "'b': {'dtype': 'U8', 'shape': [2]}}}}",
        "a b", 0,
        "a=a'a' has the shape [3], but [2] in the base\nb=b'b' is U8, but F32 in the base\n");
    char found[1000];
    expect_error(find(found, "[]", "a", 0), CKPT_ECORRUPT, "bad JSON");
}
