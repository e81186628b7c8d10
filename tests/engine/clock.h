/* The library's wall clock, which the linker sends through clock.c so that tests can move it. */
#ifndef TESTS_ENGINE_CLOCK_H
#define TESTS_ENGINE_CLOCK_H

#include <stdint.h>

extern _Atomic int64_t clock_ahead_ms;

#endif
