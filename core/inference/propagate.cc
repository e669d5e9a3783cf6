#include "core/inference/propagate.h"

#include <algorithm>
#include <tuple>

#include "core/inference/legality.h"

namespace shardplan {
namespace {

// One given dim's wish for the cuts of one factor.
struct Claim {
  FactorId factor;
  Cuts cuts;
  bool reduced;
  int tensor_factors;  // How many factors the claiming tensor has.
  int position;        // By tensor, then dim, then factor.
  int identical = 1;
};
using Claims = absl::InlinedVector<Claim, 12>;

class Propagator {
 public:
  Propagator(const Signature& signature, const ProcessMesh& mesh)
      : signature_(signature), mesh_(mesh) {
    strategy_.cuts.resize(signature.factors.size());
  }

  Strategy Run(Direction direction, absl::Span<const TensorSpec> leaders) && {
    const bool forward = direction == Direction::kForward;
    for (size_t i = 0; i < leaders.size(); ++i) {
      AddClaims(forward ? signature_.inputs[i] : signature_.outputs[i],
                leaders[i]);
    }
    if (!forward) DropClaimsThatNoInputCarries();
    OrderClaims();
    Grant();
    Extend();
    Nest();
    if (signature_.all_or_nothing && CutsReducedFactor()) {
      std::fill(strategy_.cuts.begin(), strategy_.cuts.end(), Cuts());
    }
    if (forward) KeepPartials(leaders);
    return std::move(strategy_);
  }

 private:
  const Factor& factor(FactorId id) const { return signature_.factors[id]; }

  bool ShowsOnlySomeCuts(Dim dim) const {
    return signature_.routing && dim == signature_.routing->arrived;
  }

  void AddClaims(const Operand& operand, const TensorSpec& tensor) {
    if (!operand.present || operand.follows || tensor.absent) return;
    int tensor_factors = 0;
    for (const Dim dim : operand.dims) {
      tensor_factors += static_cast<int>(signature_.FactorsOf(dim).size());
    }
    const auto claim = [&](FactorId id, Cuts cuts) {
      if (cuts.empty() || factor(id).role != Factor::Role::kPass) return;
      claims_.push_back({id, cuts, factor(id).reduce != Reduce::kNone,
                         tensor_factors, static_cast<int>(claims_.size())});
    };
    for (int axis = 0; axis < operand.dims.size(); ++axis) {
      const Cuts given = tensor.dist_attr.cuts[axis];
      if (given.empty() || ShowsOnlySomeCuts(operand.dims[axis])) continue;
      const auto factors = signature_.FactorsOf(operand.dims[axis]);
      if (factors.size() == 1) {
        claim(factors[0], given);
        continue;
      }
      // A factor takes leading cuts while they divide it. The next one gets
      // any only if this one is fully cut.
      auto next = given.begin();
      for (const FactorId id : factors) {
        Cuts taken;
        for (; next != given.end() &&
               StillDivides(mesh_, factor(id), taken, *next);
             ++next) {
          taken.push_back(*next);
        }
        claim(id, taken);
        if (!IsFullyCut(mesh_, factor(id), taken)) break;
      }
    }
  }

  void DropClaimsThatNoInputCarries() {
    absl::InlinedVector<bool, 16> carried(signature_.factors.size());
    for (const Operand& input : signature_.inputs) {
      for (const Dim dim : input.dims) {
        for (const FactorId id : signature_.FactorsOf(dim)) carried[id] = true;
      }
    }
    claims_.erase(
        std::remove_if(claims_.begin(), claims_.end(),
                       [&](const Claim& c) { return !carried[c.factor]; }),
        claims_.end());
  }

  void OrderClaims() {
    if (claims_.size() < 2) return;
    const auto wish = [](const Claim& c) { return std::tie(c.factor, c.cuts); };
    std::sort(
        claims_.begin(), claims_.end(),
        [&](const Claim& a, const Claim& b) { return wish(a) < wish(b); });
    for (Claim* run = claims_.begin(); run != claims_.end();) {
      Claim* const end = std::find_if(run, claims_.end(), [&](const Claim& c) {
        return wish(c) != wish(*run);
      });
      const auto identical = static_cast<int>(end - run);
      for (; run != end; ++run) run->identical = identical;
    }
    const auto rank = [](const Claim& c) {
      return std::tuple(c.reduced, -c.tensor_factors, -c.cuts.size(),
                        -c.identical, c.position);
    };
    std::sort(
        claims_.begin(), claims_.end(),
        [&](const Claim& a, const Claim& b) { return rank(a) < rank(b); });
  }

  // Gives a claim's factor those of its mesh dims that are still unused.
  void Take(const Claim& claim, bool must_divide) {
    Cuts& cuts = strategy_.cuts[claim.factor];
    const MeshDimSet taken =
        used_ - SharableDims(signature_, strategy_.cuts, claim.factor);
    for (const int mesh_dim : claim.cuts) {
      if (taken.contains(mesh_dim)) continue;
      const auto fits = must_divide ? StillDivides : CanCutAgain;
      if (!fits(mesh_, factor(claim.factor), cuts, mesh_dim)) return;
      cuts.push_back(mesh_dim);
      used_.insert(mesh_dim);
    }
  }

  void Grant() {
    for (const Claim& claim : claims_) {
      if (strategy_.cuts[claim.factor].empty()) {
        Take(claim, /*must_divide=*/false);
      }
    }
  }

  void Extend() {
    for (const Claim& claim : claims_) {
      if (!strategy_.cuts[claim.factor].empty()) {
        Take(claim, /*must_divide=*/true);
      }
    }
  }

  void Nest() {
    for (bool changed = !used_.empty(); changed;) {
      changed = false;
      FindStridedCuts(signature_, mesh_, strategy_.cuts,
                      [&](FactorId id, FactorId) {
                        strategy_.cuts[id] = Cuts();
                        changed = true;
                      });
    }
  }

  bool CutsReducedFactor() const {
    return std::any_of(claims_.begin(), claims_.end(), [&](const Claim& c) {
      return c.reduced && !strategy_.cuts[c.factor].empty();
    });
  }

  // The kind that every present member of `group` holds on `mesh_dim`, if the
  // op's outputs can inherit it.
  Reduce SharedKind(absl::Span<const TensorSpec> inputs, int group,
                    int mesh_dim) const {
    Reduce kind = Reduce::kNone;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Operand& input = signature_.inputs[i];
      if (!input.present || !input.linear_groups.contains(group)) continue;
      const Reduce held = inputs[i].dist_attr.partials[mesh_dim];
      if (held == Reduce::kNone || (kind != Reduce::kNone && held != kind)) {
        return Reduce::kNone;
      }
      kind = held;
    }
    return KeepableKinds(signature_, group).contains(kind) ? kind
                                                           : Reduce::kNone;
  }

  void KeepPartials(absl::Span<const TensorSpec> inputs) {
    MeshDimSet candidates;
    for (const TensorSpec& input : inputs) {
      candidates |= input.dist_attr.partials.mesh_dims();
    }
    if (candidates.empty()) return;
    Partials pending;
    for (size_t id = 0; id < strategy_.cuts.size(); ++id) {
      for (const int mesh_dim : strategy_.cuts[id]) {
        candidates = candidates - MeshDimSet{mesh_dim};
        pending.Add(mesh_dim, PendingKind(signature_, factor(id)));
      }
    }
    for (const int mesh_dim : candidates) {
      for (int group = 0; group < std::ssize(signature_.linear_kinds);
           ++group) {
        const Reduce kind = SharedKind(inputs, group, mesh_dim);
        if (kind == Reduce::kNone || !pending.CanMixWith(kind)) continue;
        pending.Add(mesh_dim, kind);
        strategy_.kept.push_back({mesh_dim, group, kind});
        break;
      }
    }
  }

  const Signature& signature_;
  const ProcessMesh& mesh_;
  Claims claims_;
  MeshDimSet used_;  // By Grant and Extend.
  Strategy strategy_;
};

}  // namespace

Strategy Propagate(const Signature& signature, const ProcessMesh& mesh,
                   Direction direction, absl::Span<const TensorSpec> leaders) {
  return Propagator(signature, mesh).Run(direction, leaders);
}

}  // namespace shardplan
