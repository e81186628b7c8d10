/* The cores that a process has, by its affinity, its cgroup and its neighbours. */
#include "base/cores.h"
#include "tests/support/scratch.h"

#include <sched.h>
#include <stdio.h>
#include <sys/stat.h>

static void put(const char *name, const char *text)
{
    FILE *file = fopen(scratch_path(name), "w");
    cr_assert(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static void make(const char *folder)
{
    cr_assert_eq(mkdir(scratch_path(folder), 0777), 0);
}

static struct core_limit quota_in(const char *listing)
{
    put("listing", listing);
    return core_quota_read(scratch_path("listing"), scratch_path("mounts"));
}

Test(cores, the_tightest_quota_above_a_process_counts_and_is_shared_by_those_below_it)
{
    make("mounts"), make("mounts/job"), make("mounts/job/a"), make("mounts/job/b");
    cr_assert_eq(quota_in("0::/job/a\n").cores, 0);
    put("mounts/job/cpu.max", "650000 100000\n");
    put("mounts/job/a/cpu.max", "max 100000\n");
    put("mounts/job/b/cpu.max", "50000 100000\n");
    cr_assert_eq(quota_in("0::/job/a\n").cores, 7);
    cr_assert_eq(quota_in("0::/job/b\n").cores, 1);
    cr_assert_eq(quota_in("0::/job/a\n").owner, quota_in("0::/job\n").owner);
    cr_assert_neq(quota_in("0::/job/a\n").owner, quota_in("0::/job/b\n").owner);
}

Test(cores, a_container_has_the_quota_of_its_mounts_root_in_either_version)
{
    make("mounts"), make("mounts/cpu,cpuacct");
    const char *listing = "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n0::/\nmalformed\n";
    put("mounts/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    put("mounts/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
    cr_assert_eq(quota_in(listing).cores, 0);
    put("mounts/cpu,cpuacct/cpu.cfs_quota_us", "400000\n");
    cr_assert_eq(quota_in(listing).cores, 4);
    put("mounts/cpu.max", "200000 100000\n");
    cr_assert_eq(quota_in("0::/\n").cores, 2);
}

Test(cores, a_pinned_process_has_one)
{
    cpu_set_t one = {0};
    CPU_SET(sched_getcpu(), &one);
    cr_assert_eq(sched_setaffinity(0, sizeof one, &one), 0);
    struct core_limits limits;
    core_limits_read(&limits);
    cr_assert_eq(core_limits_least(&limits), 1);
}

Test(cores, processes_divide_only_what_they_share)
{
    struct core_limits processes[] = {{{1, 64}, {0}},    {{1, 64}, {7, 5}}, {{1, 64}, {7, 5}},
                                      {{1, 64}, {8, 5}}, {{2, 64}, {0}},    {{3, 1}, {0}},
                                      {{3, 1}, {0}}};
    unsigned expected[] = {16, 3, 3, 5, 64, 1, 1};
    core_limits_divide(processes, 7);
    for (size_t i = 0; i < 7; i++)
        cr_assert_eq(core_limits_least(&processes[i]), expected[i], "process %zu", i);
}
