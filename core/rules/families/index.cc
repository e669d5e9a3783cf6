// Ops that read or write at indices. Indices are global, so the dims that they
// address stay whole unless the caller masks the lookup.
#include "core/rules/families/families.h"

namespace shardplan {
namespace {

// Each shard of the vocabulary gives the rows that it has and zeros otherwise.
template <int kIds, int kTable>
absl::StatusOr<Signature> Embedding(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckRank(kTable, 2));
  SignatureBuilder op(call);
  const Dims table = op.Input(kTable);
  op.Reduced(table[0]).Owe(table[0], ObligationKind::kMaskLookup);
  return op.Output(op.Input(kIds) + table[1], call.DTypeOf(kTable)).Build();
}

absl::StatusOr<Signature> OneHot(const OpCall& call) {
  ASSIGN_OR_RETURN(const int64_t classes, call.IntAtLeast("num_classes", 1));
  SignatureBuilder op(call);
  return op.Output(op.Input(0) + op.WholeDim(classes), DType::kFloat32).Build();
}

// Declares input 1, a list of positions. As in Paddle, it may be a column.
absl::StatusOr<Dims> Positions(const OpCall& call, SignatureBuilder& op,
                               int least_rank) {
  if (call.Rank(1) == 2 && call.Size(1, 1) == 1) return op.Input(1).Before(1);
  RETURN_IF_ERROR(call.CheckRank(1, least_rank, 1));
  return op.Input(1);
}

template <int kLeastIndexRank>
absl::StatusOr<Signature> Gather(const OpCall& call) {
  ASSIGN_OR_RETURN(const int axis, call.Axis("axis", call.Rank(0)));
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  ASSIGN_OR_RETURN(const Dims index, Positions(call, op, kLeastIndexRank));
  return op.KeepWhole(x[axis]).Output(x.With(axis, index)).Build();
}

struct Addressing {
  Dims x;
  Dims lookups;  // One per address.
  Dims slice;    // What lies at each address.
};

// Input 1 holds addresses into the leading dims of input 0 along its last dim.
absl::StatusOr<Addressing> AddressNd(const OpCall& call, SignatureBuilder& op) {
  RETURN_IF_ERROR(call.CheckMinRank(1, 1));
  const int64_t depth = call.Size(1, -1);
  if (depth == kUnknownSize || depth > call.Rank(0)) {
    return call.BadShape(1, "a known last size of at most x's rank, ",
                         call.Rank(0));
  }
  const Dims x = op.Input(0);
  const Dims index = op.Input(1);
  op.KeepWhole(x.Before(depth)).KeepWhole(index[-1]);
  return Addressing{x, index.Before(-1), x.From(depth)};
}

absl::StatusOr<Signature> GatherNd(const OpCall& call) {
  SignatureBuilder op(call);
  ASSIGN_OR_RETURN(const Addressing at, AddressNd(call, op));
  return op.Output(at.lookups + at.slice).Build();
}

// As x[:, i, j] in NumPy. The indices broadcast against each other, and their
// dims replace those that they address, which start at `axis`.
absl::StatusOr<Signature> Index(const OpCall& call) {
  ASSIGN_OR_RETURN(const int axis, call.Axis("axis", call.Rank(0)));
  const int end = axis + call.input_count() - 1;
  if (end > call.Rank(0)) {
    return call.BadShape(0, "a dim for each index, from axis ", axis, " on");
  }
  Shape picks;
  for (int i = 1; i < call.input_count(); ++i) {
    if (call.DTypeOf(i) == DType::kBool) {
      return Invalid(call.inputs[i].Field(), ".dtype: got bool, but ", call.op,
                     " needs positions, not a mask");
    }
    picks = BroadcastShape(picks, call.ShapeOf(i));
  }
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  const Dims lookups = op.NewDims(picks);
  for (int i = 1; i < call.input_count(); ++i) op.ExpectBroadcast(i, lookups);
  op.KeepWhole(x.Before(end).From(axis));
  return op.Output(x.Before(axis) + lookups + x.From(end)).Build();
}

// Where updates are added to input 0, each shard of them may be added on its
// own, as long as input 0 counts once.
void MayAccumulate(SignatureBuilder& op, const Dims& updates, bool adds) {
  op.Reduced(updates, adds ? Reduce::kSum : Reduce::kNone).Avoid(updates);
  if (adds) op.Addend(0);
}

absl::StatusOr<Signature> ScatterNdAdd(const OpCall& call) {
  SignatureBuilder op(call);
  ASSIGN_OR_RETURN(const Addressing at, AddressNd(call, op));
  MayAccumulate(op, at.lookups, /*adds=*/true);
  return op.Expect(2, at.lookups + at.slice).Output(at.x).Build();
}

absl::StatusOr<Signature> Scatter(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckMinRank(0, 1));
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  ASSIGN_OR_RETURN(const Dims index, Positions(call, op, /*least_rank=*/0));
  op.KeepWhole(x[0] + index).Expect(2, x.With(0, index));
  return op.Output(x).Build();
}

absl::StatusOr<Signature> IndexPut(const OpCall& call) {
  const int value = call.input_count() - 1;
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  Shape picks;
  int depth = 0;
  for (int i = 1; i < value; ++i) {
    // A mask addresses as many dims as it has, and picks an unknown number.
    const bool mask = call.DTypeOf(i) == DType::kBool;
    const int start = std::exchange(depth, depth + (mask ? call.Rank(i) : 1));
    if (depth > x.size()) return call.BadShape(0, "a dim for each index");
    if (mask) op.Expect(i, x.Before(depth).From(start));
    picks = mask ? BroadcastShape(picks, {kUnknownSize})
                 : BroadcastShape(picks, call.ShapeOf(i));
  }
  const Dims lookups = op.NewDims(picks);
  MayAccumulate(op, lookups, call.attrs.Bool("accumulate"));
  for (int i = 1; i < value; ++i) {
    if (call.DTypeOf(i) == DType::kBool) {
      op.KeepWhole(lookups);
    } else {
      op.ExpectBroadcast(i, lookups);
    }
  }
  op.KeepWhole(x.Before(depth)).ExpectBroadcast(value, lookups + x.From(depth));
  return op.Output(x).Build();
}

// The dims of an index into input 0 along `axis`. Elsewhere it may be shorter
// than the array, and then their shards would not line up. Unknown sizes could
// differ too.
absl::StatusOr<Dims> IndexAlong(const OpCall& call, SignatureBuilder& op,
                                const Dims& array, int axis) {
  RETURN_IF_ERROR(call.CheckRank(1, array.size()));
  Dims index = array;
  for (int dim = 0; dim < array.size(); ++dim) {
    const int64_t have = call.Size(0, dim);
    const int64_t size = call.Size(1, dim);
    if (dim != axis && size == have && size != kUnknownSize) continue;
    if (dim != axis && size > have && have != 1 && have != kUnknownSize) {
      return call.BadShape(1, "sizes within the array's, ",
                           FormatSizes(call.ShapeOf(0)), ", off the axis");
    }
    op.KeepWhole(array[dim]);
    index[dim] = dim == axis ? op.NewDim(size) : op.WholeDim(size);
  }
  op.Expect(1, index);
  return index;
}

absl::StatusOr<Signature> TakeAlongAxis(const OpCall& call) {
  ASSIGN_OR_RETURN(const int axis, call.Axis("axis", call.Rank(0)));
  SignatureBuilder op(call);
  ASSIGN_OR_RETURN(const Dims index, IndexAlong(call, op, op.Input(0), axis));
  return op.Output(index).Build();
}

absl::StatusOr<Signature> PutAlongAxis(const OpCall& call) {
  ASSIGN_OR_RETURN(const int axis, call.Axis("axis", call.Rank(0)));
  SignatureBuilder op(call);
  const Dims array = op.Input(0);
  ASSIGN_OR_RETURN(Dims values, IndexAlong(call, op, array, axis));
  op.KeepWhole(values[axis]);
  // The values broadcast to the index, or reach beyond it.
  for (int dim = -std::min(call.Rank(2), values.size()); dim < 0; ++dim) {
    const int64_t size = call.Size(2, dim);
    if (size == kUnknownSize || (size != 1 && size > call.Size(1, dim))) {
      values[dim] = op.KeepWhole(values[dim]).WholeDim(size);
    }
  }
  return op.ExpectBroadcast(2, values).Output(array).Build();
}

// Each box samples its own image anywhere, channel by channel.
absl::StatusOr<Signature> RoiAlign(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckRank(0, 4));
  RETURN_IF_ERROR(call.CheckRank(1, 2));
  ASSIGN_OR_RETURN(const int64_t height, call.IntAtLeast("pooled_height", 1));
  ASSIGN_OR_RETURN(const int64_t width, call.IntAtLeast("pooled_width", 1));
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  const Dim boxes = op.NewDim(call.Size(1, 0));
  op.KeepWhole(x.Without(1)).Expect(1, {boxes, op.WholeDim(4)}).Expect(2, x[0]);
  // Which image a box belongs to follows from its global position.
  if (call.Has(2) || call.Size(0, 0) != 1) op.KeepWhole(boxes);
  return op.Output(Dims{boxes, x[1]} + op.WholeDims({height, width})).Build();
}

}  // namespace

void AddIndexRules(RuleRegistry& registry) {
  const AttrSpecs axis = {Int("axis", 0)};
  const GradientSpec of_table = {.outputs = "weight_grad",
                                 .shape_only = "weight"};
  const GradientSpec of_x = {.outputs = "x_grad", .shape_only = "x"};
  registry.Add({.op = "embedding",
                .inputs = "x, weight",
                .attrs = {Int("padding_idx", -1), Bool("sparse", false)},
                .signature = Embedding<0, 1>},
               of_table);
  registry.Add({.op = "c_embedding",
                .inputs = "weight, x",
                .attrs = {Int("start_index", 0), Int("vocab_size", -1)},
                .signature = Embedding<1, 0>},
               of_table);
  registry.Add(
      {.op = "one_hot", .attrs = {Int("num_classes")}, .signature = OneHot});
  registry.Add({"gather", "x, index", "out", axis, Gather<0>}, of_x);
  registry.Add(
      {"index_select",
       "x, index",
       "out",
       {Int("axis", 0).Or("dim")},
       Gather<1>},
      {.outputs = "x_grad", .shape_only = "x", .lead = Lead::kForwardOperands});
  registry.Add({"gather_nd", "x, index", "out", {}, GatherNd}, of_x);
  registry.Add({"index", "x, indices[]", "out", axis, Index}, of_x);
  registry.Add({"scatter_nd_add", "x, index, updates", "out", {}, ScatterNdAdd},
               {.outputs = "x_grad, updates_grad", .shape_only = "x, updates"},
               {.inputs = "index, updates, out_grad",
                .outputs = "x_grad, updates_grad",
                .shape_only = "updates"});
  registry.Add({.op = "scatter",
                .inputs = "x, index, updates",
                .attrs = {Bool("overwrite", true)},
                .signature = Scatter},
               {.inputs = "index, updates, out_grad",
                .outputs = "x_grad, updates_grad",
                .shape_only = "updates"});
  registry.Add({.op = "index_put",
                .inputs = "x, indices[], value",
                .attrs = {Bool("accumulate", false)},
                .signature = IndexPut},
               {.outputs = "x_grad, value_grad", .shape_only = "x, value"});
  registry.Add({.op = "take_along_axis",
                .inputs = "arr, indices",
                .attrs = {Int("axis").Or("Axis")},
                .signature = TakeAlongAxis},
               {.outputs = "arr_grad", .shape_only = "arr"});
  registry.Add({.op = "put_along_axis",
                .inputs = "arr, indices, values",
                .attrs = {Int("axis").Or("Axis"),
                          Str("reduce", "assign")
                              .Or("Reduce")
                              .OneOf({"assign", "add", "mul", "multiply",
                                      "mean", "amax", "amin"}),
                          Bool("include_self", true).Or("Include_self")},
                .signature = PutAlongAxis},
               {.inputs = "arr, indices, values, out, out_grad",
                .outputs = "arr_grad, values_grad"});
  registry.Add({.op = "roi_align",
                .inputs = "x, boxes, boxes_num?",
                .attrs = {Int("pooled_height", 1), Int("pooled_width", 1),
                          Float("spatial_scale", 1), Int("sampling_ratio", -1),
                          Bool("aligned", false)},
                .signature = RoiAlign},
               of_x);
  registry.AddAlias("lookup_table_v2", "embedding", {{"sparse", "is_sparse"}});
}

}  // namespace shardplan
