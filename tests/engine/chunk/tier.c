/* Every kernel that this CPU runs gives the format's codes. tests/arm/ has the same for NEON. */
#include "tests/support/tier_check.h"

#include <criterion/criterion.h>

Test(tier, the_portable_kernel_follows_the_format)
{
    cr_assert_eq(kernel_mistakes(&tier_kernel_portable), 0);
}

Test(tier, every_kernel_that_this_cpu_runs_follows_the_format)
{
    const struct tier_kernel *kernels[] = {tier_kernel_fastest(), tier_kernel_avx512(),
                                           tier_kernel_avx2(), tier_kernel_neon()};
    for (size_t i = 0; i < sizeof kernels / sizeof(void *); i++)
        cr_assert(!kernels[i] || kernel_mistakes(kernels[i]) == 0, "kernel %zu", i);
}
