/* Allocation, arenas, vectors and size-prefixed structs. */
#include "base/memory.h"
#include "tests/support/scratch.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

Test(memory, a_size_that_overflows_is_out_of_memory)
{
    struct arena pool = {0};
    cr_assert_null(mem_alloc(SIZE_MAX / 2 + 2, 2));
    cr_assert_not_null(strstr(ckpt_error_message(), "out of memory"));
    cr_assert_null(arena_alloc(&pool, SIZE_MAX / 2 + 2, 2));
    cr_assert_null(arena_alloc(&pool, SIZE_MAX, 1));
}

static int live;

static void *counting_resize(void *memory, size_t size)
{
    live += !memory;
    return realloc(memory, size);
}

static void counting_release(void *memory)
{
    live--;
    free(memory);
}

Test(memory, the_allocator_can_be_replaced_and_restored)
{
    ckpt_allocator_set(counting_resize, counting_release);
    char *text = mem_format("%s-%d", "pack", 7);
    cr_assert_str_eq(text, "pack-7");
    cr_assert_eq(live, 1);
    mem_free(text);
    mem_free(NULL);
    cr_assert_eq(live, 0);
    ckpt_allocator_set(NULL, NULL);
    text = mem_strdup("x");
    cr_assert_eq(live, 0);
    mem_free(text);
}

Test(memory, arena_allocations_are_zeroed_aligned_and_apart)
{
    struct arena pool = {0};
    uint8_t *blocks[100];
    for (size_t i = 0; i < COUNT_OF(blocks); i++) {
        blocks[i] = arena_alloc(&pool, i * i * i + 1, 1);
        cr_assert((uintptr_t)blocks[i] % 16 == 0 && blocks[i][i * i * i] == 0);
        memset(blocks[i], (int)i, i * i * i + 1);
    }
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        cr_assert(blocks[i][0] == i && blocks[i][i * i * i] == i);
    cr_assert_str_eq(arena_format(&pool, "%s%d", arena_strdup(&pool, "a"), 1), "a1");
    arena_free(&pool);
    cr_assert_null(pool.blocks);
}

static int compare_ints(const void *a, const void *b)
{
    return COMPARE(*(const int *)a, *(const int *)b);
}

Test(memory, a_vector_grows_sorts_and_survives_a_refusal)
{
    VEC(int) numbers = {0};
    VEC_SORT(&numbers, compare_ints);
    for (int i = 999; i >= 0; i--)
        expect_ok(VEC_PUSH(&numbers, i));
    expect_error(VEC_RESERVE(&numbers, SIZE_MAX / 2), CKPT_ENOMEM, "out of memory");
    VEC_SORT(&numbers, compare_ints);
    int next = 0;
    VEC_EACH (number, &numbers)
        cr_assert_eq(*number, next++);
    cr_assert_eq(next, 1000);
    VEC_FREE(&numbers);
}

Test(memory, pages_are_aligned_reused_and_not_inherited)
{
    struct pages block = {0};
    expect_ok(pages_reserve(&block, MIB));
    uint8_t *first = block.data;
    expect_ok(pages_reserve(&block, KIB));
    cr_assert(block.data == first && (uintptr_t)first % 4096 == 0);
    pid_t child = fork();
    if (child == 0)
        _exit(msync(first, MIB, MS_ASYNC) == 0); /* fails where nothing is mapped */
    int status;
    cr_assert(waitpid(child, &status, 0) == child && status == 0);
    pages_free(&block);
    cr_assert_null(block.data);
}

Test(memory, options_cross_releases_by_their_size)
{
    uint32_t ours[3] = {9, 9, 9};
    expect_ok(options_copy(ours, sizeof ours, (uint32_t[]){8, 1}, "T"));
    cr_assert(ours[1] == 1 && ours[2] == 0);
    expect_ok(options_copy(ours, sizeof ours, NULL, "T"));
    cr_assert_eq(ours[1], 0);
    expect_error(options_copy(ours, sizeof ours, (uint32_t[]){0}, "T"), CKPT_EINVAL, "sizeof(T)");
    expect_error(options_copy(ours, sizeof ours, (uint32_t[]){16, 1, 2, 3}, "T"), CKPT_EUNSUPPORTED,
                 "lacks");
    expect_ok(options_copy(ours, sizeof ours, (uint32_t[]){16, 1, 2, 0}, "T"));

    uint32_t older[] = {8, 9, 9}, newer[] = {16, 9, 9, 9};
    expect_ok(options_fill(older, ours, sizeof ours, "T"));
    expect_ok(options_fill(newer, ours, sizeof ours, "T"));
    cr_assert(older[0] == 8 && older[1] == 1 && older[2] == 9);
    cr_assert(newer[0] == 16 && newer[2] == 2 && newer[3] == 0);
}
