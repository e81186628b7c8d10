#include "tests/engine/clock.h"

#include "base/system.h"

_Atomic int64_t clock_ahead_ms;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
__typeof__(clock_wall_ms) __real_clock_wall_ms, __wrap_clock_wall_ms;

int64_t __wrap_clock_wall_ms(void)
{
    return __real_clock_wall_ms() + clock_ahead_ms;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
