#ifndef SHARDPLAN_CORE_RULES_SIGNATURE_BUILDER_H_
#define SHARDPLAN_CORE_RULES_SIGNATURE_BUILDER_H_

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/rules/dims.h"
#include "core/rules/op_call.h"
#include "core/rules/signature.h"

namespace shardplan {

// The language that rules are written in. What a rule does not declare safe is
// forbidden. Build keeps whole:
//   - every dim of an input that the rule does not mention;
//   - a factor that an output lacks, unless the rule says what becomes of it;
//   - a factor that no input has, unless its cut owes a local shape;
//   - a factor that occurs twice in one tensor.
// Statements about an absent input do nothing. The first shape that does not
// fit is remembered, and Build returns it.
class SignatureBuilder {
 public:
  explicit SignatureBuilder(const OpCall& call);

  // ---- Dims ----

  Dim NewDim(int64_t size);
  Dims NewDims(ShapeView shape);
  Dim WholeDim(int64_t size);
  Dims WholeDims(ShapeView shape);
  // One dim that holds all of `parts`, major first.
  Dim Product(const Dims& parts);
  // A dim that is cut as `dim` is, although its size differs.
  Dim Resized(Dim dim, int64_t size);
  // Lets one mesh dim cut both `rows` and the later `targets`, which are plain
  // dims. Returns the dim of the rows that reach a process, which a tensor with
  // `targets` must have in place of `rows`.
  Dim Routed(Dim rows, Dim targets);
  int64_t SizeOf(Dim dim) const { return signature_.SizeOf(dim); }

  // ---- Inputs ----

  // Gives `input` new dims of its own shape.
  Dims Input(int input);
  // Requires `input` to have `dims`.
  SignatureBuilder& Expect(int input, const Dims& dims);
  // Requires `input` to broadcast to `leading`, right-aligned, and then to have
  // `trailing`.
  SignatureBuilder& ExpectBroadcast(int input, const Dims& leading,
                                    const Dims& trailing = {});
  // Broadcasts all inputs against each other, and returns the common dims.
  Dims BroadcastInputs();

  // ---- Outputs, in order. The default dtype is the first input's. ----

  SignatureBuilder& Output(const Dims& dims, std::optional<DType> dtype = {});
  SignatureBuilder& OutputIf(bool produced, const Dims& dims,
                             std::optional<DType> dtype = {});
  // Says that the last output depends on no factor that it lacks.
  SignatureBuilder& Separate();
  // One output, shaped like the broadcast inputs.
  SignatureBuilder& Elementwise(std::optional<DType> dtype = {}) {
    return Output(BroadcastInputs(), dtype);
  }

  // ---- Factors ----

  SignatureBuilder& KeepWhole(const Dims& dims);
  SignatureBuilder& KeepWhole(const Dims& dims, AxisSet axes);
  SignatureBuilder& Avoid(const Dims& dims);
  // A cut leaves a partial of `kind`. With kNone, they stay whole.
  SignatureBuilder& Reduced(const Dims& dims, Reduce kind = Reduce::kSum);
  SignatureBuilder& Even(const Dims& dims);
  // The kernel cannot run on a shard that has none of these dims.
  SignatureBuilder& NonEmpty(const Dims& dims);
  // Outputs that lack these dims do not depend on them.
  SignatureBuilder& Independent(const Dims& dims);
  SignatureBuilder& Owe(const Dims& dims, ObligationKind kind);

  // ---- The op as a whole ----

  // These inputs may stay partial together. Earlier groups are tried first.
  SignatureBuilder& LinearIn(absl::Span<const int> inputs,
                             ReduceSet kinds = kLinearKinds);
  SignatureBuilder& LinearInAll(ReduceSet kinds = kLinearKinds);
  // Only moves elements, so its inputs may keep any partial that they share.
  SignatureBuilder& Moves() { return LinearInAll(kEveryKind); }
  // `input` is added to the reduced result. It joins every linear group.
  SignatureBuilder& Addend(int input);
  SignatureBuilder& Follows(int input);
  SignatureBuilder& ShapeOnly(int input);
  // Training treats the results as if they did not depend on `input`.
  SignatureBuilder& Detached(int input);
  SignatureBuilder& AllOrNothing();
  SignatureBuilder& Random(bool is_random = true);
  // Attributes state the output's global shape, so every cut owes a local one.
  SignatureBuilder& Shaped(bool is_shaped = true);
  // Its output is its input's memory, read in another way.
  SignatureBuilder& View();
  // It multiplies its first `inputs` inputs at each of `points`.
  SignatureBuilder& Contracts(const Dims& points, int inputs = 2);
  // A mask spares it all but the `visited` share of its points.
  SignatureBuilder& Attends(const Dims& points, double visited);
  SignatureBuilder& Exchanges(Exchange exchange);
  SignatureBuilder& Holds(KernelBuffer scratch);

  // Also checks the outputs that the caller gave. Leaves the builder empty.
  absl::StatusOr<Signature> Build();

 private:
  template <typename Change>
  SignatureBuilder& ForEachFactor(const Dims& dims, Change change);
  void ForbidUndeclaredCuts();

  const OpCall& call_;
  Signature signature_;
  bool shaped_ = false;
  absl::Status status_;
};

// Checks that `argument` has `dims`, and settles unknown sizes from it.
absl::Status MatchShape(const OpCall& call, const Argument& argument,
                        const Dims& dims, Signature& signature);

// Does so for each output that the caller gave and the op produces.
absl::Status MatchGivenOutputs(const OpCall& call, Signature& signature);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RULES_SIGNATURE_BUILDER_H_
