/* Every kernel that this CPU runs gives the format's codes. tests/arm/ has the same for NEON. */
#include "tests/support/tier_check.h"

#include <criterion/criterion.h>

Test(tier, the_portable_kernel_follows_the_format)
{
    cr_assert_eq(kernel_mistakes(&tier_kernel_portable), 0);
}

Test(tier, the_fastest_kernel_follows_the_format)
{
    cr_assert_eq(kernel_mistakes(tier_kernel_fastest()), 0);
}
