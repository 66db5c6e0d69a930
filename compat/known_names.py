"""The paths and private names by which Feedline knows other libraries' code without importing it."""

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"
V1_FUNCTIONS = f"{V1}.functional"
# Each Compose class, and the method that calls its members.
COMPOSES = {f"{V1}.transforms.Compose": "__call__", f"{V2}._container.Compose": "forward"}
# Each Normalize class, and the function that does its work.
NORMALIZERS = {
    f"{V1}.transforms.Normalize": f"{V1}._functional_tensor.normalize",
    f"{V2}._misc.Normalize": f"{V2}.functional._misc.normalize_image",
}
TV_FOLDERS = "torchvision.datasets.folder"
TV_IMAGE = "torchvision.tv_tensors._image.Image"
TV_RETURN_TYPE_HOME = "torchvision.tv_tensors._torch_function_helpers"

TIMM_TRANSFORMS, TIMM_AUGMENT = "timm.data.transforms", "timm.data.auto_augment"
TIMM_DATASET = "timm.data.dataset.ImageDataset"

TORCH_SUBSET = "torch.utils.data.dataset.Subset"
MODULE_LIST = "torch.nn.modules.container.ModuleList"
# Of the private containers in a torch.nn.Module, only these affect a call.
MODULE_CONTAINERS = ("_forward_hooks", "_forward_pre_hooks", "_modules")

NDARRAYS = ("mxnet.ndarray.ndarray.NDArray", "mxnet.numpy.ndarray")
NORMALIZE_FIELDS = ("mean", "_mean"), ("std", "_std")  # Each has most libraries' name, and Gluon's.

# The functions that pickles of arrays name, before NumPy 2 and since.
NUMPY_RECONSTRUCT = ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct")
NUMPY_FROM_BUFFER = ("numpy.core.numeric._frombuffer", "numpy._core.numeric._frombuffer")

# Prefixes of the paths of image transforms, and of datasets that open their files with Pillow.
IMAGE_TRANSFORMS = (
    *(f"{V1}.", TIMM_TRANSFORMS, TIMM_AUGMENT, "albumentations.", "kornia.augmentation"),
    *("mxnet.gluon.data.vision.transforms", "gluoncv.data.transforms"),
)
PILLOW_DATASETS = ("torchvision.datasets.", "timm.data.dataset.")
DECODING_FUNCTIONS = frozenset({"imread", "imdecode", "read_image", "decode_image", "decode_jpeg"})
