/* Checks the kernels on 64-bit Arm. test_kernels.py builds and runs it. */
#include "tests/support/tier_check.h"

#include <stdio.h>

int main(void)
{
    const struct tier_kernel *fastest = tier_kernel_fastest();
    printf("%s: %u mistakes\n", fastest == tier_kernel_neon() ? "neon" : "other",
           kernel_mistakes(fastest));
    printf("portable: %u mistakes\n", kernel_mistakes(&tier_kernel_portable));
    return 0;
}
