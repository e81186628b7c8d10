/* Which of the tensors to be exported hold NaN, as their saves noted. Nothing is read. */
#ifndef ENGINE_EXPORT_NANS_H
#define ENGINE_EXPORT_NANS_H

#include "engine/export/select.h"

/* What it takes from a base in the store counts, and so does an adapter that is merged into it. */
bool export_tensor_has_nan(const struct export_tensor *tensor,
                           const struct export_request *request);

void export_warn_of_nan(const struct export_tensors *tensors, const struct export_request *request);

/* The same for the stored tensors that the options choose. */
void export_warn_of_stored_nan(ckpt_checkpoint *checkpoint, const ckpt_export_options *options);

#endif
