/* The settings, the counts and the planned fault. */
#include "tests/gpu/doubles/cuda/internal.h"

#include <string.h>

struct settings set = {.hang_after = UINT64_MAX};

static struct double_counts counts;
static struct double_fault fault;
static bool is_armed;
static const char *struck_call;

struct double_counts *double_tallies(void)
{
    return &counts;
}

void tally_add(struct tally *counted, size_t bytes)
{
    counted->made++;
    counted->live++;
    counted->bytes += bytes;
    if (counted->peak_bytes < counted->bytes)
        counted->peak_bytes = counted->bytes;
}

void tally_remove(struct tally *counted, size_t bytes)
{
    counted->live--;
    counted->bytes -= bytes;
}

bool double_fault_strikes(void)
{
    if (!is_armed || !double_in_library() ||
        (fault.call && strncmp(call_name(), fault.call, strlen(fault.call)) != 0))
        return false;
    if (fault.skip > 0) {
        fault.skip--;
        return false;
    }
    is_armed = fault.lasts;
    struck_call = call_name();
    set.has_refused_pin |= strcmp(struck_call, "cudaHostRegister") == 0;
    if (fault.fatal)
        scheduler_kill();
    return true;
}

#define LOCKED(...)                  \
    do {                             \
        double_lock(__func__, NULL); \
        __VA_ARGS__;                 \
        double_unlock();             \
    } while (0)

static void set_favour(enum favour streams)
{
    LOCKED(set.favoured = streams);
}

static struct double_counts get_counts(void)
{
    struct double_counts double_counts;
    LOCKED(double_counts = counts);
    return double_counts;
}

static void plan_fault(struct double_fault planned)
{
    LOCKED(fault = planned, is_armed = true, struck_call = NULL);
}

static const char *struck(void)
{
    const char *call;
    LOCKED(call = struck_call);
    return call;
}

static void hang_after(uint64_t bytes)
{
    LOCKED(set.hang_after = bytes);
}

static void ignore_wait(uint64_t number)
{
    LOCKED(set.ignored_wait = number);
}

static void hasten_events(void)
{
    LOCKED(set.hastens_events = true);
}

static void restore(void)
{
    LOCKED(set = (struct settings){.favoured = set.favoured,
                                   .hang_after = UINT64_MAX,
                                   .has_refused_pin = set.has_refused_pin},
           is_armed = false);
}

static void remove_driver(void)
{
    LOCKED(set.has_no_driver = true);
}

static void set_free_bytes(size_t bytes)
{
    LOCKED(memory_set_free(bytes));
}

const struct double_controls gpu_double = {set_favour,    get_counts,    plan_fault,    struck,
                                           hang_after,    ignore_wait,   hasten_events, restore,
                                           remove_driver, set_free_bytes};
