// Ops that regroup dims and leave the elements in order.
#include <algorithm>
#include <numeric>

#include "core/rules/families/families.h"

namespace shardplan {
namespace {

// A size as a known multiple of some of x's unknown sizes, named by their axes.
struct Extent {
  int64_t known = 1;
  AxisSet unknowns;

  int64_t size() const { return unknowns.empty() ? known : kUnknownSize; }
  bool is_one() const { return known == 1 && unknowns.empty(); }
  void operator*=(const Extent& other) {
    known = MultiplySizes(known, other.known);
    unknowns |= other.unknowns;
  }
  bool operator==(const Extent&) const = default;
};
using Extents = absl::InlinedVector<Extent, 6>;

Extents ExtentsOf(ShapeView shape) {
  Extents extents;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    extents.push_back(shape[axis] == kUnknownSize ? Extent{1, {axis}}
                                                  : Extent{shape[axis]});
  }
  return extents;
}

Extent Total(absl::Span<const Extent> extents) {
  Extent total;
  for (const Extent& extent : extents) total *= extent;
  return total;
}

// Reads one shape from its major end, and builds each dim from its pieces.
class Walk {
 public:
  Walk(SignatureBuilder& op, const Extents& extents)
      : op_(op), extents_(extents) {
    FinishDims();
  }

  bool done() const { return dims_.size() == std::ssize(extents_); }
  const Extent& rest() const { return rest_; }  // Of the current dim.
  const Dims& dims() const { return dims_; }

  void Take(const Extent& piece, Dim dim) {
    pieces_.push_back(dim);
    rest_ = {rest_.known / piece.known, rest_.unknowns - piece.unknowns};
    if (rest_.is_one()) FinishDims();
  }

  Extent TakeRestWhole() {
    const Extent taken = rest_;
    pieces_.push_back(op_.WholeDim(taken.size()));
    FinishDims();
    return taken;
  }

 private:
  void FinishDims() {
    if (!pieces_.empty()) dims_.push_back(op_.Product(pieces_));
    pieces_ = {};
    while (!done() && extents_[dims_.size()].is_one()) {
      dims_.push_back(op_.NewDim(1));
    }
    if (!done()) rest_ = extents_[dims_.size()];
  }

  SignatureBuilder& op_;
  const Extents& extents_;
  Dims dims_;
  Dims pieces_;
  Extent rest_;
};

// The largest major piece that can be cut alike in both, if any. The contract
// promises an even cut of x's unknown dims, not of their parts.
Extent CommonPiece(const Extent& from, const Extent& to) {
  if (from.unknowns.empty()) return {std::gcd(from.known, to.known)};
  const bool kept = from.known == 1 && (from.unknowns - to.unknowns).empty();
  return kept ? from : Extent();
}

struct Regrouped {
  Dims x;
  Dims out;
};

// Walks both shapes, peeling off shared factors. From remainders that share
// none, all is whole until the products line up again.
Regrouped Regroup(SignatureBuilder& op, const Extents& from,
                  const Extents& to) {
  Walk x(op, from);
  Walk out(op, to);
  bool aligned = Total(from).known != 0 && Total(to).known != 0;
  while (aligned && !x.done() && !out.done()) {
    if (const Extent piece = CommonPiece(x.rest(), out.rest());
        !piece.is_one()) {
      const Dim shared = op.NewDim(piece.size());
      x.Take(piece, shared);
      out.Take(piece, shared);
      continue;
    }
    Extent left = x.TakeRestWhole();
    Extent right = out.TakeRestWhole();
    while (left != right) {
      const bool x_behind = left.unknowns == right.unknowns
                                ? left.known < right.known
                                : (left.unknowns - right.unknowns).empty();
      aligned = !(x_behind ? x : out).done();
      if (!aligned) break;
      (x_behind ? left : right) *= (x_behind ? x : out).TakeRestWhole();
    }
  }
  while (!x.done()) x.TakeRestWhole();
  while (!out.done()) out.TakeRestWhole();
  return {x.dims(), out.dims()};
}

absl::StatusOr<Signature> Finish(SignatureBuilder& op, const Regrouped& dims,
                                 bool shaped) {
  return op.Expect(0, dims.x)
      .Output(dims.out)
      .Moves()
      .View()
      .Shaped(shaped)
      .Build();
}

// Fills in `to[*open]`, or else the one unknown of `from` that `to` does not
// copy, so that the totals agree. Returns whether they can.
bool Balance(Extents& from, Extents& to, std::optional<size_t> open) {
  const Extent have = Total(from);
  const Extent want = Total(to);
  const AxisSet spare = have.unknowns - want.unknowns;
  if (want.known == kSaturatedSize) return false;
  if (have.known == 0 || want.known == 0) {
    if (open) to[*open].known = 0;
    return open ? want.known != 0
                : want.known == 0 && (have.known == 0 || !spare.empty());
  }
  if (open) {
    const int64_t common = std::gcd(have.known, want.known);
    to[*open] = {have.known / common, spare};
    if (spare.empty()) return common == want.known;
    from[*spare.begin()].known = want.known / common;
    return true;
  }
  if (spare.size() == 1) from[*spare.begin()] = {want.known / have.known};
  return spare.empty() ? have.known == want.known
                       : want.known % have.known == 0;
}

absl::StatusOr<Signature> Reshape(const OpCall& call) {
  const auto shape = call.attrs.Ints("shape");
  if (std::ssize(shape) > kMaxTensorRank.value) {
    return PastLimit("attrs.shape", shape.size(), "dims", kMaxTensorRank);
  }
  Extents from = ExtentsOf(call.ShapeOf(0));
  Extents to(shape.size());
  std::optional<size_t> open;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 0) {
      to[axis].known = shape[axis];
    } else if (shape[axis] == 0 && axis < from.size()) {
      to[axis] = from[axis];
    } else if (shape[axis] == -1 && !open) {
      open = axis;
    } else {
      return call.BadInts("shape", "positive sizes, 0 to copy one of x's ",
                          from.size(), " dims, and at most one -1");
    }
  }
  if (!Balance(from, to, open)) {
    return call.BadInts("shape", "as many elements as x, of shape ",
                        FormatSizes(call.ShapeOf(0)));
  }
  SignatureBuilder op(call);
  return Finish(op, Regroup(op, from, to), /*shaped=*/true);
}

// With several unknown sizes in `to`, nothing says which of x's they are. What
// lines up regardless is a known head, then one evenly cut dim, and a known
// tail.
Regrouped RegroupLoosely(SignatureBuilder& op, ShapeView from, ShapeView to) {
  const auto known = [&op](ShapeView a, ShapeView b) {
    return Regroup(op, ExtentsOf(a), ExtentsOf(b));
  };
  Regrouped head;
  const ShapeView prefix =
      to.first(std::find(to.begin(), to.end(), kUnknownSize) - to.begin());
  for (size_t axis = 0; axis < from.size(); ++axis) {
    if (from[axis] == 1 ||
        ElementCount(from.first(axis)) != ElementCount(prefix))
      continue;
    head = known(from.first(axis), prefix);
    head.x.push_back(op.NewDim(from[axis]));
    head.out.push_back(op.Even(head.x[-1]).Resized(head.x[-1], kUnknownSize));
    break;
  }
  from.remove_prefix(head.x.size());
  to.remove_prefix(head.out.size());
  // The longest tails with equal known sizes. The empty ones always qualify.
  size_t i = 0;
  size_t j = 0;
  while (true) {
    const int64_t left = ElementCount(from.subspan(i));
    const int64_t right = ElementCount(to.subspan(j));
    if (left >= 1 && left == right) break;
    ++(left < 1 || (right >= 1 && left > right) ? i : j);
  }
  const Regrouped tail = known(from.subspan(i), to.subspan(j));
  return {head.x + op.WholeDims(from.first(i)) + tail.x,
          head.out + op.WholeDims(to.first(j)) + tail.out};
}

// For gradients, whose target is the shape of out_grad.
absl::StatusOr<Signature> RegroupAsResult(const OpCall& call, bool shaped) {
  const ShapeView target = call.outputs[0].shape;
  SignatureBuilder op(call);
  Extents from = ExtentsOf(call.ShapeOf(0));
  Extents to = ExtentsOf(target);
  const Extent total = Total(to);
  const auto misfit = [&] {
    return call.BadShape(0, "as many elements as out_grad, of shape ",
                         FormatSizes(target));
  };
  if (total.unknowns.size() > (total.known == 0 ? 0 : 1)) {
    if (total.known != 0 && !Divides(total.known, Total(from).size()))
      return misfit();
    return Finish(op, RegroupLoosely(op, call.ShapeOf(0), target), shaped);
  }
  std::optional<size_t> open;
  if (!total.unknowns.empty()) {
    open = *total.unknowns.begin();
    to[*open] = {};
  }
  if (!Balance(from, to, open)) return misfit();
  return Finish(op, Regroup(op, from, to), shaped);
}

absl::StatusOr<Signature> Flatten(const OpCall& call) {
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  if (x.empty()) {
    // A scalar becomes a vector. It takes the default axes too.
    for (const char* name : {"start_axis", "stop_axis"}) {
      if (call.attrs.Int(name) != 1)
        RETURN_IF_ERROR(call.Axis(name, 1).status());
    }
    return op.Output(op.NewDim(1)).Moves().View().Build();
  }
  ASSIGN_OR_RETURN(const int start, call.Axis("start_axis", x.size()));
  ASSIGN_OR_RETURN(const int stop, call.Axis("stop_axis", x.size()));
  if (stop < start) return call.BadInt("stop_axis", "no less than start_axis");
  const Dim merged = op.Product(x.Before(stop + 1).From(start));
  return op.Output(x.Before(start) + merged + x.From(stop + 1))
      .Moves()
      .View()
      .Build();
}

// A shard can have size 1 where the tensor has not. So unless the listed axes
// are exactly the ones that go, the local call must name those.
bool SqueezeIsShaped(const OpCall& call, AxisSet listed) {
  for (const int axis : listed) {
    if (call.Size(0, axis) != 1) return true;
  }
  return listed.empty();
}

absl::StatusOr<AxisSet> SqueezedAxes(const OpCall& call) {
  AxisSet listed;
  for (const int64_t axis : call.attrs.Ints("axis")) {
    ASSIGN_OR_RETURN(const AxisSet one,
                     call.Axes("axis", {axis}, call.Rank(0)));
    listed |= one;
  }
  return listed;
}

absl::StatusOr<Signature> Squeeze(const OpCall& call) {
  ASSIGN_OR_RETURN(const AxisSet listed, SqueezedAxes(call));
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  Dims out;
  for (int axis = 0; axis < x.size(); ++axis) {
    const bool named = listed.empty() || listed.contains(axis);
    if (!named || call.Size(0, axis) != 1) out.push_back(x[axis]);
  }
  return op.Output(out)
      .Moves()
      .View()
      .Shaped(SqueezeIsShaped(call, listed))
      .Build();
}

absl::StatusOr<Signature> Unsqueeze(const OpCall& call) {
  const auto axes = call.attrs.Ints("axis");
  if (call.Rank(0) + std::ssize(axes) > kMaxTensorRank.value) {
    return PastLimit("attrs.axis", call.Rank(0) + axes.size(), "output dims",
                     kMaxTensorRank);
  }
  SignatureBuilder op(call);
  Dims out = op.Input(0);
  for (const int64_t given : axes) {
    ASSIGN_OR_RETURN(const int axis, call.Axis("axis", given, out.size() + 1));
    out = out.Before(axis) + op.NewDim(1) + out.From(axis);
  }
  return op.Output(out).Moves().View().Build();
}

// The gradient of an op with an `axis` list may be given none.
GradientSpec Regrouping(bool shaped, const SignatureFunction& by_axis = {}) {
  return {.attrs = by_axis ? std::optional<AttrSpecs>() : AttrSpecs(),
          .shape_only = "x",
          .forward_signature = [=](const OpCall& call) {
            return by_axis && !call.attrs.Ints("axis").empty()
                       ? by_axis(call)
                       : RegroupAsResult(call, shaped);
          }};
}

}  // namespace

void AddReshapeRules(RuleRegistry& registry) {
  registry.Add(
      {.op = "reshape", .attrs = {Ints("shape")}, .signature = Reshape},
      Regrouping(/*shaped=*/true));
  registry.Add({.op = "flatten",
                .attrs = {Int("start_axis", 1), Int("stop_axis", 1)},
                .signature = Flatten},
               Regrouping(/*shaped=*/false));
  registry.Add(
      {.op = "squeeze", .attrs = {Ints("axis", {})}, .signature = Squeeze},
      Regrouping(/*shaped=*/true, Squeeze));
  registry.Add(
      {.op = "unsqueeze", .attrs = {Ints("axis", {})}, .signature = Unsqueeze},
      Regrouping(/*shaped=*/false, Unsqueeze));
  registry.AddAlias("legacy_reshape", "reshape");
  registry.AddAlias("reshape2", "reshape");
  registry.AddAlias("unsqueeze2", "unsqueeze", {{"axis", "axes"}});
}

}  // namespace shardplan
