// All that the engine knows of an op. Each tensor dim is a product of factors,
// and annotations say what cutting each factor does.
#ifndef SHARDPLAN_CORE_RULES_SIGNATURE_H_
#define SHARDPLAN_CORE_RULES_SIGNATURE_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "core/base/small_set.h"
#include "core/placement/dtype.h"
#include "core/placement/partials.h"
#include "core/rules/dims.h"

namespace shardplan {

// What a caller must do beyond running the plain kernel. Numbered as on the
// wire, where each is explained.
enum class ObligationKind : uint8_t {
  kMaskLookup = 1,
  kDistinctSeeds,
  kKernelCommunicates,
  kGlobalCount,
  kLocalShape,
  // Rules offer these only to a caller that allows them.
  kBalanceQueries,
  kRouteTokens,
};
using ObligationSet = SmallSet<ObligationKind, uint8_t>;

using FactorId = int32_t;

struct Factor {
  // Ordered from the most to the least free.
  enum class Role : uint8_t {
    kPass,
    kAvoided,  // May soundly be cut, but propagation keeps it whole.
    kWhole,
  };

  int64_t size;
  Role role = Role::kPass;
  // What a cut leaves pending in each output that lacks the factor.
  Reduce reduce = Reduce::kNone;
  bool even = false;      // Only cuts that divide it are sound.
  bool nonempty = false;  // Only cuts that leave every process some of it are.
  // Results that lack it do not depend on it, so they are never partial for it.
  bool independent = false;
  ObligationSet owes;  // When cut.
};

// Indices into Signature::linear_kinds.
using LinearGroups = SmallSet<int, uint8_t>;

struct Operand {
  Dims dims;
  DType dtype = DType::kFloat32;
  bool present = false;
  // How often its bytes cross the memory bus: never within a fused chain, and
  // twice for an accumulator.
  uint8_t passes = 1;

  // Of inputs.
  bool follows = false;     // Its placement does not lead the others'.
  bool shape_only = false;  // The kernel reads only its shape.
  bool detached = false;    // No gradient flows back to it.
  LinearGroups linear_groups;

  // An input that is added to a reduced result, or that input's gradient.
  bool addend = false;

  // An input that a contraction multiplies, or that input's gradient.
  bool multiplied = false;

  // Of outputs: it depends on no factor that it lacks.
  bool separate = false;
};

// The kinds of kernel that do enough arithmetic to count.
enum class Arithmetic : uint8_t { kNone, kContraction, kAttention };

// Whose kernel: the op's own, or its gradient's.
enum class KernelPass : uint8_t { kForward, kBackward };

// Memory that a kernel uses beside its operands and results.
struct KernelBuffer {
  KernelPass pass;
  Dims dims;
  DType dtype;
  double times = 1;  // How many elements it has for each of those of `dims`.
  std::optional<ObligationKind> owed;  // If set, it exists only to meet this.
};

// A collective that a kernel runs itself, along the mesh dims for which it owes
// `sent.owed`.
struct Exchange {
  // Numbered as the steps of a reshard are.
  enum class Kind : uint8_t {
    kAllReduce = 1,
    kAllGather,
    kReduceScatter,
    kAllToAll,
    kPermute,
  };

  Kind kind;
  absl::string_view what;  // A literal.
  KernelBuffer sent;
  // The output of its kernel that it serves, if it is not run without that.
  std::optional<int> output;
};

// Two factors that one mesh dim may cut at once. The kernel then sends each row
// to the process that holds its target, and owes kRouteTokens.
struct Routing {
  FactorId rows;
  FactorId targets;  // A later factor.
  Dim arrived;       // The rows once they are sent, which that cut spares.
};

struct Rule;

struct Signature {
  struct DimEntry {
    int64_t size;
    int32_t first_factor;  // Into `dim_factors`.
    int32_t factor_count;
  };

  absl::InlinedVector<Operand, 4> inputs;
  absl::InlinedVector<Operand, 2> outputs;
  absl::InlinedVector<Factor, 10> factors;
  absl::InlinedVector<DimEntry, 12> dims;
  absl::InlinedVector<FactorId, 16> dim_factors;

  // Per linear group: the partial kinds that its members may keep together.
  absl::InlinedVector<ReduceSet, 4> linear_kinds;
  // Set if the operands are those of the rule's second form.
  const Rule* form = nullptr;
  bool is_gradient = false;
  bool random = false;          // Owes distinct seeds, even if nothing is cut.
  bool all_or_nothing = false;  // If a reduced factor would be cut, cut none.
  // It takes no time, and its output aliases the one input that is not
  // shape-only.
  bool is_view = false;
  Arithmetic arithmetic = Arithmetic::kNone;
  Dims points;                 // What that arithmetic loops over.
  double flops_per_point = 0;  // On average, in the forward kernel.
  std::optional<Routing> routing;
  // These two list the entries of both passes.
  std::vector<Exchange> exchanges;    // In the order in which they run.
  std::vector<KernelBuffer> scratch;  // Held only while the kernel runs.

  int64_t SizeOf(Dim dim) const { return dims[static_cast<int>(dim)].size; }

  Shape ShapeOf(const Dims& tensor) const {
    Shape shape;
    for (const Dim dim : tensor) shape.push_back(SizeOf(dim));
    return shape;
  }

  // Adds a dim made of the last `factor_count` entries of `dim_factors`.
  Dim AddDim(int64_t size, int32_t factor_count) {
    const auto end = static_cast<int32_t>(dim_factors.size());
    dims.push_back({size, end - factor_count, factor_count});
    return static_cast<Dim>(dims.size() - 1);
  }

  // Whether `tensor` can have `shape`. If so, unknown sizes are taken from it.
  bool Settle(const Dims& tensor, ShapeView shape);

  // Major first. A dim of size 1 has none.
  absl::Span<const FactorId> FactorsOf(Dim dim) const {
    const DimEntry& entry = dims[static_cast<int>(dim)];
    return {dim_factors.data() + entry.first_factor,
            static_cast<size_t>(entry.factor_count)};
  }

  // What cutting `factor` leaves pending in an output that lacks it.
  Reduce PendingInOutput(const Operand& output, const Factor& factor) const {
    if (output.separate || factor.independent) return Reduce::kNone;
    if (!is_gradient) return factor.reduce;
    // An addend joins after the reduction, so its gradient is no sum over it.
    const bool joins_later = output.addend && factor.reduce != Reduce::kNone;
    return joins_later ? Reduce::kNone : Reduce::kSum;
  }

  // What cutting `factor` needs pending in an input that lacks it, so that an
  // addend counts exactly once.
  Reduce PendingInInput(const Operand& input, const Factor& factor) const {
    return input.addend ? factor.reduce : Reduce::kNone;
  }
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RULES_SIGNATURE_H_
