/* How many cores a process really has: its affinity and its cgroup's quota both limit it, and other
 * processes may share either. */
#ifndef BASE_CORES_H
#define BASE_CORES_H

#include <stddef.h>
#include <stdint.h>

struct core_limit {
    uint64_t owner; /* equal in the processes of a host that share it */
    uint64_t cores; /* 0 for no limit */
};

struct core_limits {
    struct core_limit affinity, quota;
};

void core_limits_read(struct core_limits *out);

/* The tightest quota of the cgroups that a file like /proc/self/cgroup lists, and of their parents,
 * with the hierarchies mounted under `mounts`. */
struct core_limit core_quota_read(const char *listing, const char *mounts);

/* Leaves each of some processes its part of the limits that they share. */
void core_limits_divide(struct core_limits *processes, size_t count);

unsigned core_limits_least(const struct core_limits *limits);

#endif
