// Convolutions. Windows cross shard borders, so spatial dims stay whole.
#include <algorithm>

#include "absl/numeric/int128.h"
#include "core/rules/families/families.h"
#include "core/rules/families/spatial.h"

namespace shardplan {
namespace {

enum class Variant { kPlain, kDepthwise, kTransposed };

absl::StatusOr<int64_t> OutputSize(const OpCall& call, bool transposed,
                                   size_t dims, size_t dim, int64_t size) {
  const ShapeView stated =
      transposed ? call.attrs.Ints("output_size") : ShapeView();
  const int64_t kernel = call.Size(1, 2 + dim);
  if (size == kUnknownSize || kernel == kUnknownSize) {
    return stated.empty() ? kUnknownSize : stated[dim];
  }
  const absl::int128 stride = call.attrs.Ints("strides")[dim];
  const absl::int128 dilation = call.attrs.Str("padding_algorithm") == "SAME"
                                    ? 1
                                    : call.attrs.Ints("dilations")[dim];
  const absl::int128 padding = TotalPadding(call, dims, dim, size, kernel);
  const absl::int128 window = dilation * (kernel - 1) + 1;
  absl::int128 result = 0;
  if (transposed) {
    const auto extra = call.attrs.Ints("output_padding");
    result = (size - 1) * stride - padding + window;
    if (!stated.empty()) {
      if (result <= stated[dim] && stated[dim] < result + stride)
        return stated[dim];
      return call.BadInts("output_size", "a size that the input's ", size,
                          " can come from along spatial dim ", dim);
    }
    if (!extra.empty()) result += extra[dim];
  } else if (size + padding >= window) {
    result = (size + padding - window) / stride + 1;
  }
  if (result < 1) {
    return call.BadShape(0, "room for one window along spatial dim ", dim);
  }
  return static_cast<int64_t>(std::min<absl::int128>(result, kSaturatedSize));
}

template <int kSpatialDims, Variant kVariant>
absl::StatusOr<Signature> Convolution(const OpCall& call) {
  constexpr bool kTransposed = kVariant == Variant::kTransposed;
  constexpr size_t kDims = kSpatialDims;
  RETURN_IF_ERROR(call.CheckRank(0, kSpatialDims + 2));
  RETURN_IF_ERROR(call.CheckRank(1, kSpatialDims + 2));
  RETURN_IF_ERROR(CheckPerDim(call, "strides", kDims, kDims, 1));
  RETURN_IF_ERROR(CheckPerDim(call, "dilations", kDims, kDims, 1));
  RETURN_IF_ERROR(CheckPerDim(call, "paddings", kDims, 2 * kDims, 0));
  if (kTransposed) {
    RETURN_IF_ERROR(CheckPerDim(call, "output_padding", kDims, 0, 0));
    RETURN_IF_ERROR(CheckPerDim(call, "output_size", kDims, 0, 1));
  }
  const bool channels_last = HasChannelsLast(call);
  const int64_t channels = call.Size(0, channels_last ? -1 : 1);
  ASSIGN_OR_RETURN(int64_t count, call.IntAtLeast("groups", 1));
  // A depthwise op has a group per channel, also if `groups` is left at 1.
  if (kVariant == Variant::kDepthwise && count == 1 && call.Size(1, 1) == 1) {
    count = channels == 0 ? 1 : channels;
  }
  const auto per_group = [count](int64_t size) {
    return count == kUnknownSize ? kUnknownSize : DivideSize(size, count);
  };
  if (count > 1 &&
      !(Divides(count, channels) && Divides(count, call.Size(1, 0)))) {
    return call.BadInt("groups", "a divisor of the ", channels,
                       " channels and the filter's ", call.Size(1, 0), " rows");
  }

  SignatureBuilder op(call);
  const Dim batch = op.NewDim(call.Size(0, 0));
  const Dim groups = op.NewDim(count);
  const Dim in = op.NewDim(per_group(channels));
  const Dim out =
      op.NewDim(kTransposed ? call.Size(1, 1) : per_group(call.Size(1, 0)));
  op.Avoid(groups).Owe(groups, ObligationKind::kLocalShape).Reduced(in);
  op.Even(groups).NonEmpty({in, out});
  if (count != 1) op.KeepWhole({in, out});
  const Dim all_in = op.Product({groups, in});
  const Dim all_out = op.Product({groups, out});

  const ShapeView sizes = call.ShapeOf(0).subspan(channels_last ? 1 : 2, kDims);
  const auto layout = [&](Dim channel, const Dims& spatial) {
    return batch + (channels_last ? spatial + channel : channel + spatial);
  };
  const Dims image = op.WholeDims(sizes);
  const Dims filter = (kTransposed ? Dims{all_in, out} : Dims{all_out, in}) +
                      op.WholeDims(call.ShapeOf(1).subspan(2));
  op.Expect(0, layout(all_in, image)).Expect(1, filter);
  Dims spatial;
  for (size_t dim = 0; dim < kDims; ++dim) {
    ASSIGN_OR_RETURN(const int64_t size,
                     OutputSize(call, kTransposed, kDims, dim, sizes[dim]));
    spatial.push_back(op.WholeDim(size));
  }
  op.Contracts(batch + filter + (kTransposed ? image : spatial));
  return op.Output(layout(all_out, spatial), call.Promoted()).Build();
}

}  // namespace

void AddConvolutionRules(RuleRegistry& registry) {
  const AttrSpec strides = Ints("strides", {1, 1});
  const AttrSpec paddings = Ints("paddings", {0, 0});
  const AttrSpec dilations = Ints("dilations", {1, 1});
  const AttrSpec groups = Int("groups", 1);
  const AttrSpec algorithm = PaddingAlgorithm();
  const AttrSpec format = DataFormat("NCHW");
  registry.Add(
      {.op = "conv2d",
       .inputs = "input, filter",
       .attrs = {strides, paddings, algorithm, dilations, groups, format},
       .signature = Convolution<2, Variant::kPlain>},
      {});
  registry.Add(
      {.op = "depthwise_conv2d",
       .inputs = "input, filter",
       .attrs = {strides, paddings, algorithm, groups, dilations, format},
       .signature = Convolution<2, Variant::kDepthwise>},
      {});
  registry.Add(
      {.op = "conv2d_transpose",
       .inputs = "x, filter",
       .attrs = {strides, paddings, Ints("output_padding", {}),
                 Ints("output_size", {}), algorithm, groups, dilations, format},
       .signature = Convolution<2, Variant::kTransposed>},
      {});
  const AttrSpec strides_3d = Ints("strides", {1, 1, 1});
  const AttrSpec paddings_3d = Ints("paddings", {0, 0, 0});
  const AttrSpec dilations_3d = Ints("dilations", {1, 1, 1});
  registry.Add({.op = "conv3d",
                .inputs = "input, filter",
                .attrs = {strides_3d, paddings_3d, algorithm, groups,
                          dilations_3d, DataFormat("NCDHW")},
                .signature = Convolution<3, Variant::kPlain>},
               {});
  registry.Add({.op = "conv3d_transpose",
                .inputs = "x, filter",
                .attrs = {strides_3d, paddings_3d, Ints("output_padding", {}),
                          Ints("output_size", {}), algorithm, groups,
                          dilations_3d, format},
                .signature = Convolution<3, Variant::kTransposed>},
               {});
}

}  // namespace shardplan
