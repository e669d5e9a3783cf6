// Pooling and interpolation, over [batch, channel, spatial dims]. Each channel
// of each image is resampled alone, and whole.
#include <algorithm>

#include "absl/numeric/int128.h"
#include "core/rules/families/families.h"
#include "core/rules/families/spatial.h"

namespace shardplan {
namespace {

// Declares the input, and returns the dims of a result of spatial `sizes`.
Dims Resample(SignatureBuilder& op, ShapeView sizes) {
  const Dims x = op.Input(0);
  op.KeepWhole(x.From(2));
  return x.Before(2) + op.WholeDims(sizes);
}

absl::StatusOr<int64_t> WindowCount(const OpCall& call, int dim) {
  const int64_t size = call.Size(0, 2 + dim);
  if (size == kUnknownSize) return kUnknownSize;
  const absl::int128 stride = call.attrs.Ints("strides")[dim];
  const absl::int128 padding = call.attrs.Ints("paddings")[dim];
  const absl::int128 dilation =
      call.attrs.Has("dilations") ? call.attrs.Ints("dilations")[dim] : 1;
  const absl::int128 window =
      dilation * (call.attrs.Ints("kernel_size")[dim] - 1) + 1;
  const bool ceil_mode = call.attrs.Bool("ceil_mode");
  const absl::int128 slack =
      size + 2 * padding - window + (ceil_mode ? stride - 1 : 0);
  if (size == 0 || slack < 0) {
    return call.BadShape(0, "room for one window along spatial dim ", dim);
  }
  absl::int128 count = slack / stride + 1;
  // Rounding up adds no window that would start past the image.
  if (ceil_mode && (count - 1) * stride >= size + padding) --count;
  return static_cast<int64_t>(std::min<absl::int128>(count, kSaturatedSize));
}

template <int kSpatialDims, bool kWithIndex>
absl::StatusOr<Signature> Pool(const OpCall& call) {
  constexpr size_t kDims = kSpatialDims;
  RETURN_IF_ERROR(call.CheckRank(0, kSpatialDims + 2));
  RETURN_IF_ERROR(CheckPerDim(call, "kernel_size", kDims, kDims, 1));
  RETURN_IF_ERROR(CheckPerDim(call, "strides", kDims, kDims, 1));
  RETURN_IF_ERROR(CheckPerDim(call, "paddings", kDims, kDims, 0));
  if (kWithIndex)
    RETURN_IF_ERROR(CheckPerDim(call, "dilations", kDims, kDims, 1));
  // An adaptive pool's `kernel_size` is the size of its result.
  const auto kernel = call.attrs.Ints("kernel_size");
  Shape sizes(kernel.begin(), kernel.end());
  for (int dim = 0; dim < kSpatialDims && !call.attrs.Bool("adaptive"); ++dim) {
    ASSIGN_OR_RETURN(sizes[dim], WindowCount(call, dim));
  }
  SignatureBuilder op(call);
  const Dims out = Resample(op, sizes);
  op.Output(out);
  if (kWithIndex) op.Output(out, DType::kInt64);
  return op.Build();
}

absl::StatusOr<Signature> Interpolate(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckRank(0, 3, 5));
  const size_t dims = call.Rank(0) - 2;
  RETURN_IF_ERROR(CheckPerDim(call, "size", dims, dims, 1));
  SignatureBuilder op(call);
  return op.Output(Resample(op, call.attrs.Ints("size"))).Build();
}

template <int kSpatialDims>
void AddPools(RuleRegistry& registry) {
  const auto per_dim = [](absl::string_view name, int64_t value) {
    return kSpatialDims == 2 ? Ints(name, {value, value})
                             : Ints(name, {value, value, value});
  };
  const AttrSpec kernel = Ints("kernel_size");
  const AttrSpec strides = per_dim("strides", 1);
  const AttrSpec paddings = per_dim("paddings", 0);
  const AttrSpec ceil_mode = Bool("ceil_mode", false);
  const AttrSpec adaptive = Bool("adaptive", false);
  registry.Add({.op = absl::StrCat("pool", kSpatialDims, "d"),
                .attrs = {kernel, strides, paddings, ceil_mode, adaptive,
                          Str("pooling_type", "max").OneOf({"max", "avg"}),
                          Bool("exclusive", true)},
                .signature = Pool<kSpatialDims, false>},
               {});
  registry.Add({.op = absl::StrCat("max_pool", kSpatialDims, "d_with_index"),
                .outputs = "out, mask",
                .attrs = {kernel, strides, paddings, per_dim("dilations", 1),
                          ceil_mode, adaptive},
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
