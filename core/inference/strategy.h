// A strategy gives each mesh dim to one factor, to a pending partial, or to
// nothing. Only the two factors of a Routing may share one. A strategy fixes
// the placement of every operand.
#ifndef SHARDPLAN_CORE_INFERENCE_STRATEGY_H_
#define SHARDPLAN_CORE_INFERENCE_STRATEGY_H_

#include <array>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "core/placement/tensor_spec.h"
#include "core/rules/factor_cuts.h"
#include "core/rules/signature.h"

namespace shardplan {

struct Strategy {
  // A partial that a linear group keeps, and the outputs inherit.
  struct KeptPartial {
    int mesh_dim;
    int group;
    Reduce kind;

    bool operator==(const KeptPartial&) const = default;
  };

  FactorCuts cuts;
  absl::InlinedVector<KeptPartial, 2> kept;  // By ascending mesh dim.

  bool operator==(const Strategy&) const = default;
};

struct Obligation {
  ObligationKind kind;
  MeshDimSet mesh_dims;

  bool operator==(const Obligation&) const = default;
};

struct Answer {
  TensorSpecs inputs;
  TensorSpecs outputs;
  absl::InlinedVector<Obligation, 2>
      obligations;  // In the order of ObligationKind.
};

// Places a signature's present operands one at a time, as a strategy says.
class Placer {
 public:
  // Both must outlive it.
  Placer(const Signature& signature, const Strategy& strategy);

  // These fill in `dist_attr`, which is empty.
  void PlaceInput(const Operand& input, DistAttr& dist_attr) const;
  void PlaceOutput(const Operand& output, DistAttr& dist_attr) const;

  void AddObligations(Answer& answer) const;

 private:
  // Returns the mesh dims that cut a factor that the operand lacks.
  MeshDimSet PlaceCuts(const Operand& operand, DistAttr& dist_attr) const;

  const Signature& signature_;
  const Strategy& strategy_;
  MeshDimSet cutting_;
  std::array<const Factor*, kMaxMeshRank.value> cut_factor_;  // By mesh dim.
};

// Places the `given` inputs and every output as `strategy` says. The strategy
// must be one that the signature allows.
Answer Place(const Signature& signature, const Strategy& strategy,
             absl::Span<const TensorSpec> given);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_INFERENCE_STRATEGY_H_
