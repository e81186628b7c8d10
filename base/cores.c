/* Reading the limits on a process's cores from the kernel, for cgroups of versions 1 and 2. */
#include "base/cores.h"

#include "base/map.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

enum {
    LINE_BYTES = 64
};

/* Empty if it cannot be read. */
static const char *read_line(char line[LINE_BYTES], const char *folder, const char *name)
{
    char path[PATH_MAX + NAME_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file || !fgets(line, LINE_BYTES, file))
        *line = 0;
    if (file)
        fclose(file);
    return line;
}

/* No limit is "max" or -1. */
static uint64_t quota_of(const char *folder, bool is_unified)
{
    char line[LINE_BYTES], *rest;
    long long quota =
        strtoll(read_line(line, folder, is_unified ? "cpu.max" : "cpu.cfs_quota_us"), &rest, 10);
    if (quota <= 0)
        return 0;
    long long period =
        strtoll(is_unified ? rest : read_line(line, folder, "cpu.cfs_period_us"), NULL, 10);
    return period > 0 ? (uint64_t)((quota - 1) / period + 1) : 0;
}

/* In a container the path may not exist, and the quota is then that of the mount's root. */
static void tighten(struct core_limit *limit, const char *mounts, const char *controllers,
                    const char *cgroup)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/%s%s/", mounts, controllers, cgroup);
    const char *root = folder + strlen(mounts) + 1 + strlen(controllers);
    for (char *end; (end = strrchr(folder, '/')) && end >= root;) {
        *end = 0;
        struct stat info;
        uint64_t cores = quota_of(folder, !*controllers);
        if (cores > 0 && (limit->cores == 0 || cores <= limit->cores) && stat(folder, &info) == 0)
            *limit = (struct core_limit){info.st_ino, cores};
    }
}

struct core_limit core_quota_read(const char *listing, const char *mounts)
{
    struct core_limit limit = {0};
    FILE *file = fopen(listing, "re");
    char line[PATH_MAX / 2];
    while (file && fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":"), *cgroup = strsep(&rest, "\n");
        if (cgroup && (!*controllers || strstr(controllers, "cpu")))
            tighten(&limit, mounts, controllers, cgroup);
    }
    if (file)
        fclose(file);
    return limit;
}

void core_limits_read(struct core_limits *out)
{
    char boot[LINE_BYTES];
    read_line(boot, "/proc/sys/kernel/random", "boot_id");
    uint64_t host = XXH3_64bits(boot, strlen(boot));
    cpu_set_t allowed = {0};
    sched_getaffinity(0, sizeof allowed, &allowed);
    out->affinity = (struct core_limit){XXH3_64bits_withSeed(&allowed, sizeof allowed, host),
                                        max_u64((uint64_t)CPU_COUNT(&allowed), 1)};
    out->quota = core_quota_read("/proc/self/cgroup", "/sys/fs/cgroup");
    out->quota.owner ^= host;
}

static void count_sharer(struct map *sharers, const struct core_limit *limit)
{
    uint64_t *count = map_get(sharers, limit, sizeof *limit);
    if (!count && (count = arena_alloc(&sharers->arena, 1, sizeof *count)))
        map_put(sharers, limit, sizeof *limit, count);
    if (count)
        ++*count;
}

static void take_part(struct core_limit *limit, const struct map *sharers)
{
    const uint64_t *count = map_get(sharers, limit, sizeof *limit);
    if (count)
        limit->cores = (limit->cores + *count - 1) / *count;
}

/* Without the memory to count in, they keep more. */
void core_limits_divide(struct core_limits *processes, size_t count)
{
    struct map sharers = {0};
    for (size_t i = 0; i < count; i++) {
        count_sharer(&sharers, &processes[i].affinity);
        count_sharer(&sharers, &processes[i].quota);
    }
    for (size_t i = 0; i < count; i++) {
        take_part(&processes[i].affinity, &sharers);
        take_part(&processes[i].quota, &sharers);
    }
    map_free(&sharers);
}

unsigned core_limits_least(const struct core_limits *limits)
{
    return (unsigned)(limits->quota.cores ? min_u64(limits->affinity.cores, limits->quota.cores)
                                          : limits->affinity.cores);
}
