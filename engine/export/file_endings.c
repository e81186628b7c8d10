/* The endings that name a file format. Folders have dots in their names too, as llama-3.1 and
 * sft.best do. So an ending names a format only if it is listed here. */
#include "engine/export/file_endings.h"

#include "engine/files/files.h"
#include "engine/weights/pytorch_files.h"

static const char *const formats[] = {
    /* weights and models */
    ".safetensors", ".safetensor", ".pt", ".pth", ".bin", ".ckpt", ".dcp", ".distcp", ".pt2",
    ".pte", ".ptl", ".torchscript", ".t7", ".ot", ".gguf", ".ggml", ".llamafile", ".onnx", ".ort",
    ".tflite", ".litertlm", ".pb", ".pbtxt", ".keras", ".mlmodel", ".mlmodelc", ".mlpackage",
    ".engine", ".trt", ".nemo", ".mar", ".caffemodel", ".pdparams", ".pdmodel", ".mnn", ".rknn",
    ".tensors", ".pmml",
    /* arrays and serialized objects */
    ".npz", ".npy", ".h5", ".hdf5", ".hdf", ".nc", ".mat", ".zarr", ".msgpack", ".pkl", ".pickle",
    ".joblib", ".dill", ".jld2", ".parquet", ".arrow", ".feather", ".tfrecord", ".sqlite", ".db",
    /* text */
    ".json", ".jsonl", ".yaml", ".yml", ".xml", ".csv", ".tsv", ".txt",
    /* archives */
    ".tar", ".tgz", ".tbz2", ".txz", ".tzst", ".zip", ".7z", ".rar", ".gz", ".gzip", ".bz2", ".xz",
    ".lzma", ".zst", ".zstd", ".lz4"};

static bool names_format(const char *address)
{
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (path_has_ending(address, formats[i]))
            return true;
    return false;
}

/* Lightning names its sharded folders X.ckpt. */
static bool suits(const char *address, ckpt_export_format format)
{
    if (format == CKPT_FORMAT_DCP)
        return path_has_ending(address, ".dcp") || path_has_ending(address, ".distcp") ||
               path_has_ending(address, ".ckpt");
    return format == CKPT_FORMAT_PT && pytorch_file_has_ending(address);
}

int file_endings_check(const char *address, ckpt_export_format format)
{
    if (!names_format(address) || suits(address, format))
        return CKPT_OK;
    if (format == CKPT_FORMAT_PT)
        return fail(CKPT_EINVAL, "%s would be a torch.save file, not the format %s: name it X.pt",
                    address, path_ending(address));
    if (destination_is_folder(address))
        return CKPT_OK;
    return fail(
        CKPT_EINVAL,
        "%s would be a folder, not the format %s: export to X.safetensors, to X.pt, or to a "
        "folder, with a final slash if it is to have this name",
        address, path_ending(address));
}
