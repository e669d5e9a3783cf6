// Pooling and interpolation. Each channel of each image is resampled alone, and
// whole.
#include <algorithm>

#include "absl/numeric/int128.h"
#include "core/rules/families/families.h"
#include "core/rules/families/spatial.h"

namespace shardplan {
namespace {

// Declares the input, and returns the dims of a result of spatial `sizes`.
Dims Resample(const OpCall& call, SignatureBuilder& op, ShapeView sizes) {
  const Dims x = op.Input(0);
  const int channels = HasChannelsLast(call) ? -1 : 1;
  op.KeepWhole(x.Without(channels).From(1));
  const Dims image = op.WholeDims(sizes);
  return x[0] + (channels == 1 ? x[1] + image : image + x[-1]);
}

absl::StatusOr<int64_t> PooledSize(const OpCall& call, int dim) {
  const int64_t size = call.Size(0, (HasChannelsLast(call) ? 1 : 2) + dim);
  const bool global = call.attrs.Bool("global_pooling");
  const int64_t kernel = global ? size : call.attrs.Ints("kernel_size")[dim];
  // An adaptive pool's `kernel_size` is the size of its result.
  if (call.attrs.Bool("adaptive")) return kernel;
  if (global) return 1;
  if (size == kUnknownSize) return kUnknownSize;
  const absl::int128 stride = call.attrs.Ints("strides")[dim];
  const absl::int128 dilation =
      call.attrs.Has("dilations") ? call.attrs.Ints("dilations")[dim] : 1;
  const absl::int128 window = dilation * (kernel - 1) + 1;
  const absl::int128 slack =
      size + TotalPadding(call, call.Rank(0) - 2, dim, size, kernel) - window +
      (call.attrs.Bool("ceil_mode") ? stride - 1 : 0);
  if (size == 0 || slack < 0) {
    return call.BadShape(0, "room for one window along spatial dim ", dim);
  }
  return static_cast<int64_t>(
      std::min<absl::int128>(slack / stride + 1, kSaturatedSize));
}

template <int kSpatialDims, bool kWithIndex>
absl::StatusOr<Signature> Pool(const OpCall& call) {
  constexpr size_t kDims = kSpatialDims;
  RETURN_IF_ERROR(call.CheckRank(0, kSpatialDims + 2));
  RETURN_IF_ERROR(CheckPerDim(call, "kernel_size", kDims, kDims, 1));
  RETURN_IF_ERROR(CheckPerDim(call, "strides", kDims, kDims, 1));
  RETURN_IF_ERROR(
      CheckPerDim(call, "paddings", kDims, kWithIndex ? kDims : 2 * kDims, 0));
  if (kWithIndex)
    RETURN_IF_ERROR(CheckPerDim(call, "dilations", kDims, kDims, 1));
  Shape sizes(kDims);
  for (int dim = 0; dim < kSpatialDims; ++dim) {
    ASSIGN_OR_RETURN(sizes[dim], PooledSize(call, dim));
  }
  SignatureBuilder op(call);
  const Dims out = Resample(call, op, sizes);
  op.Output(out);
  if (kWithIndex) op.Output(out, DType::kInt64);
  return op.Build();
}

absl::StatusOr<Signature> Interpolate(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckRank(0, 3, 5));
  const size_t dims = call.Rank(0) - 2;
  RETURN_IF_ERROR(CheckPerDim(call, "size", dims, dims, 1));
  SignatureBuilder op(call);
  return op.Output(Resample(call, op, call.attrs.Ints("size"))).Build();
}

template <int kSpatialDims>
void AddPools(RuleRegistry& registry) {
  const auto per_dim = [](absl::string_view name, int64_t value) {
    return kSpatialDims == 2 ? Ints(name, {value, value})
                             : Ints(name, {value, value, value});
  };
  const AttrSpec kernel = Ints("kernel_size").Or("ksize");
  const AttrSpec strides = per_dim("strides", 1);
  const AttrSpec paddings = per_dim("paddings", 0);
  const AttrSpec ceil_mode = Bool("ceil_mode", false);
  const AttrSpec adaptive = Bool("adaptive", false);
  const AttrSpec global = Bool("global_pooling", false);
  registry.Add(
      {.op = absl::StrCat("pool", kSpatialDims, "d"),
       .attrs = {kernel, strides, paddings, ceil_mode, Bool("exclusive", true),
                 DataFormat(kSpatialDims == 2 ? "NCHW" : "NCDHW"),
                 Str("pooling_type", "max").OneOf({"max", "avg"}), global,
                 adaptive, PaddingAlgorithm()},
       .signature = Pool<kSpatialDims, false>},
      {}, {.inputs = "x, out, out_grad"});
  registry.Add({.op = absl::StrCat("max_pool", kSpatialDims, "d_with_index"),
                .outputs = "out, mask",
                .attrs = {kernel, strides, paddings, global, adaptive,
                          ceil_mode, per_dim("dilations", 1)},
                .signature = Pool<kSpatialDims, true>},
               {.inputs = "x, mask, out_grad"});
}

}  // namespace

void AddResampleRules(RuleRegistry& registry) {
  AddPools<2>(registry);
  AddPools<3>(registry);
  registry.Add(
      {.op = "interpolate", .attrs = {Ints("size")}, .signature = Interpolate},
      {.shape_only = "x"});
}

}  // namespace shardplan
