#include "core/inference/explain.h"

#include <algorithm>
#include <array>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/inference/legality.h"
#include "core/inference/signature_text.h"

namespace shardplan {
namespace {

using Phrases = std::vector<std::string>;

// `value` in the largest of `units`, each 1000 of the last, that it fills.
std::string InUnits(double value, absl::Span<const absl::string_view> units) {
  while (value >= 999.5 && units.size() > 1) {
    value /= 1000;
    units.remove_prefix(1);
  }
  return absl::StrFormat("%.3g %s", value, units[0]);
}

std::string Time(double seconds) {
  return seconds == 0 ? "no time"
                      : InUnits(seconds * 1e9, {"ns", "us", "ms", "s"});
}

std::string Bytes(double bytes) {
  return InUnits(bytes, {"B", "kB", "MB", "GB", "TB"});
}

absl::string_view ObligationName(ObligationKind kind) {
  constexpr absl::string_view kNames[] = {
      "MASK_LOOKUP", "DISTINCT_SEEDS",  "KERNEL_COMMUNICATES", "GLOBAL_COUNT",
      "LOCAL_SHAPE", "BALANCE_QUERIES", "ROUTE_TOKENS"};
  return kNames[static_cast<int>(kind) - 1];
}

// The tensor dim that `mesh_dim` cuts, or -1.
int CutAxis(const DistAttr& dist_attr, int mesh_dim) {
  for (int axis = 0; axis < std::ssize(dist_attr.cuts); ++axis) {
    if (dist_attr.cuts[axis].ToSet().contains(mesh_dim)) return axis;
  }
  return -1;
}

class Explainer {
 public:
  Explainer(const Choice& choice, const PlacementText& text)
      : choice_(choice),
        signature_(choice.signature),
        text_(text),
        names_(choice.rule, choice.signature) {
    cut_factor_.fill(kNoFactor);
    for (FactorId id = 0; id < std::ssize(signature_.factors); ++id) {
      for (const int mesh_dim : choice.strategy.cuts[id]) {
        cut_factor_[mesh_dim] = id;
      }
    }
  }

  std::string Run() && {
    Say(choice_.rule.op, " is ", names_.ToString());
    DescribeMesh();
    DescribeInputs();
    DescribeOutputs();
    for (const auto& [kind, mesh_dims] : choice_.priced.answer.obligations) {
      Say("The caller owes ", ObligationName(kind),
          mesh_dims.empty() ? "" : " over ", text_.Format(mesh_dims));
    }
    DescribeCost();
    return absl::StrJoin(lines_, "\n");
  }

 private:
  static constexpr FactorId kNoFactor = -1;

  template <typename... Pieces>
  void Say(const Pieces&... pieces) {
    lines_.push_back(absl::StrCat(pieces..., "."));
  }

  bool propagates() const { return choice_.policy == Policy::kPropagate; }

  // A bare index would read as a count.
  std::string MeshDim(int mesh_dim) const {
    const std::string name = text_.Format(MeshDimSet{mesh_dim});
    return name == absl::StrCat(mesh_dim) ? "mesh dim " + name : name;
  }

  std::string Job(int mesh_dim) const {
    if (const FactorId id = cut_factor_[mesh_dim]; id != kNoFactor) {
      return absl::StrCat(MeshDim(mesh_dim), " cuts ", names_.FactorName(id));
    }
    for (const auto& kept : choice_.strategy.kept) {
      if (kept.mesh_dim != mesh_dim) continue;
      return absl::StrCat(MeshDim(mesh_dim), " passes on a partial ",
                          ReduceName(kept.kind));
    }
    return absl::StrCat(MeshDim(mesh_dim), " holds copies");
  }

  void DescribeMesh() {
    Phrases jobs;
    for (int mesh_dim = 0; mesh_dim < choice_.mesh.rank(); ++mesh_dim) {
      jobs.push_back(Job(mesh_dim));
    }
    Say(propagates() ? "Following the given placements, "
                     : "At the least cost, ",
        absl::StrJoin(jobs, "; "));
  }

  // Why `operand` does not have the `given` cuts on `axis`, of which it lacks
  // `mesh_dim`.
  std::string WhyCutGoes(const Operand& operand, int axis, Cuts given,
                         int mesh_dim) const {
    const Dim dim = operand.dims[axis];
    const auto factors = signature_.FactorsOf(dim);
    if (factors.empty()) {
      return absl::StrCat(
          "its dim ", axis,
          signature_.SizeOf(dim) == 1 ? " has size 1" : " must stay whole");
    }
    // The factor that the cut would fall on, and the cuts outside it there.
    size_t place = 0;
    Cuts outer;
    for (const int cut : given) {
      if (place + 1 < factors.size() &&
          IsFullyCut(choice_.mesh, signature_.factors[factors[place]], outer)) {
        ++place;
        outer = Cuts();
      }
      if (cut == mesh_dim) break;
      outer.push_back(cut);
    }
    const Factor& factor = signature_.factors[factors[place]];
    const std::string& name = names_.FactorName(factors[place]);
    if (factor.role == Factor::Role::kWhole) return name + " must stay whole";
    if (!CanCutAgain(choice_.mesh, factor, outer, mesh_dim)) {
      return MeshDim(mesh_dim) +
             (factor.even ? " does not cut " + name + " evenly"
                          : " would leave a process none of " + name);
    }
    if (propagates() && factor.role == Factor::Role::kAvoided) {
      return absl::StrCat("PROPAGATE keeps ", name,
                          " whole, though CHEAPEST may cut it");
    }
    if (cut_factor_[mesh_dim] != kNoFactor) return Job(mesh_dim) + " instead";
    bool strided = false;
    FactorCuts cuts = choice_.strategy.cuts;
    cuts[factors[place]].push_back(mesh_dim);
    FindStridedCuts(signature_, choice_.mesh, cuts, [&](FactorId id, FactorId) {
      strided |= id == factors[place];
    });
    if (strided) return absl::StrCat("a cut of ", name, " would be strided");
    if (!propagates()) return absl::StrCat("cutting ", name, " would not pay");
    if (operand.follows) return "it follows the other operands";
    if (!choice_.strategy.cuts[factors[place]].empty()) {
      return absl::StrCat(name, " takes other cuts first");
    }
    return signature_.all_or_nothing
               ? "PROPAGATE cuts nothing where this op's contraction would be "
                 "cut, though CHEAPEST may cut it"
               : absl::StrCat("PROPAGATE keeps ", name, " whole");
  }

  // Whether each linear group of `input` has a member that is given without
  // this partial.
  bool OthersLack(const Operand& input, Reduce kind, int mesh_dim) const {
    LinearGroups spoiled;
    for (size_t i = 0; i < choice_.query.inputs.size(); ++i) {
      if (signature_.inputs[i].present &&
          choice_.query.inputs[i].dist_attr.partials[mesh_dim] != kind) {
        spoiled |= signature_.inputs[i].linear_groups;
      }
    }
    return (input.linear_groups - spoiled).empty();
  }

  std::string WhyPartialGoes(const Operand& input, Reduce kind,
                             int mesh_dim) const {
    bool commutes = false;
    for (const int group : input.linear_groups) {
      commutes |= KeepableKinds(signature_, group).contains(kind);
    }
    const std::string partial =
        absl::StrCat("partial ", ReduceName(kind), " on ", MeshDim(mesh_dim));
    if (!commutes) return "the op cannot take its " + partial;
    if (cut_factor_[mesh_dim] != kNoFactor) return Job(mesh_dim) + " instead";
    for (const auto& kept : choice_.strategy.kept) {
      if (kept.mesh_dim != mesh_dim || kept.kind != kind) continue;
      return absl::StrCat("the op passes on another operand's ", partial,
                          " and cannot take both");
    }
    if (!propagates()) {
      return absl::StrCat("keeping its ", partial, " would not pay");
    }
    return OthersLack(input, kind, mesh_dim)
               ? absl::StrCat("its ", partial,
                              " passes only if other operands hold it too")
               : absl::StrCat("its ", partial,
                              " cannot mix with the result's other partials");
  }

  std::string WhyItDiffers(const Operand& operand, const DistAttr& given,
                           const DistAttr& needed) const {
    Phrases reasons;
    for (int mesh_dim = 0; mesh_dim < choice_.mesh.rank(); ++mesh_dim) {
      const int axis = CutAxis(given, mesh_dim);
      const Reduce kind = given.partials[mesh_dim];
      if (axis == CutAxis(needed, mesh_dim) &&
          kind == needed.partials[mesh_dim]) {
        continue;
      }
      std::string reason = Job(mesh_dim);
      if (axis >= 0) {
        reason = WhyCutGoes(operand, axis, given.cuts[axis], mesh_dim);
      } else if (kind != Reduce::kNone) {
        reason = is_forward() ? WhyPartialGoes(operand, kind, mesh_dim)
                              : "PROPAGATE ignores the outputs' partials";
      } else if (is_forward() && needed.partials[mesh_dim] != Reduce::kNone) {
        reason = absl::StrCat("it must count once in the ",
                              ReduceName(needed.partials[mesh_dim]), " over ",
                              MeshDim(mesh_dim));
      }
      if (!absl::c_linear_search(reasons, reason)) reasons.push_back(reason);
    }
    if (reasons.empty()) return "all operands must order their cuts alike";
    return absl::StrJoin(reasons, " and ");
  }

  bool is_forward() const {
    return choice_.query.direction == Direction::kForward;
  }

  std::string Steps(const Reshard& reshard) const {
    Phrases steps;
    for (const ReshardStep& step : reshard.steps) {
      steps.push_back(absl::StrCat(StepKindName(step.kind), "(",
                                   text_.Format(step.mesh_dims.ToSet()), ")"));
    }
    return absl::StrCat(absl::StrJoin(steps, ", "),
                        steps.size() == 1 ? " takes " : " take ",
                        Time(reshard.cost.seconds()));
  }

  // Says `lead` and the first few of `count` phrases.
  void SayList(absl::string_view lead, const Phrases& first, size_t count) {
    if (count == 0) return;
    Say(lead, absl::StrJoin(first, ", "),
        count > first.size()
            ? absl::StrCat(" and ", count - first.size(), " more")
            : "");
  }

  // Calls `say` for the first few of `indices`, and counts the rest.
  template <typename SayOne>
  void SayFirst(const std::vector<int>& indices, absl::string_view rest,
                SayOne say) {
    const size_t shown = std::min(indices.size(), kMaxShownOperands);
    for (size_t i = 0; i < shown; ++i) say(indices[i]);
    if (shown < indices.size()) Say(indices.size() - shown, " more ", rest);
  }

  void DescribeInputs() {
    const TensorSpecs& needed = choice_.priced.answer.inputs;
    Phrases listed;
    size_t count = 0;
    std::vector<int> moved;
    for (int i = 0; i < std::ssize(needed); ++i) {
      if (needed[i].absent) continue;
      if (is_forward() && !choice_.priced.reshards[i].steps.empty()) {
        moved.push_back(i);
      } else if (count++ < kMaxShownOperands) {
        listed.push_back(absl::StrCat(names_.InputName(i), " ",
                                      text_.Format(needed[i].dist_attr)));
      }
    }
    SayList(is_forward() ? "Kept as given: " : "Needed: ", listed, count);
    SayFirst(moved, "inputs move", [&](int i) {
      const DistAttr& given = choice_.query.inputs[i].dist_attr;
      Say(names_.InputName(i), " moves from ", text_.Format(given), " to ",
          text_.Format(needed[i].dist_attr), ", because ",
          WhyItDiffers(signature_.inputs[i], given, needed[i].dist_attr), "; ",
          Steps(choice_.priced.reshards[i]));
    });
  }

  void DescribeOutputs() {
    const TensorSpecs& outputs = choice_.priced.answer.outputs;
    const TensorSpecs& asked = choice_.query.outputs;
    Phrases listed;
    size_t count = 0;
    std::vector<int> differing;
    for (int i = 0; i < std::ssize(outputs); ++i) {
      if (outputs[i].absent) continue;
      if (!is_forward() && i < std::ssize(asked) && !asked[i].absent &&
          asked[i].dist_attr != outputs[i].dist_attr) {
        differing.push_back(i);
      } else if (count++ < kMaxShownOperands) {
        listed.push_back(absl::StrCat(names_.OutputName(i), " ",
                                      text_.Format(outputs[i].dist_attr)));
      }
    }
    SayList("Produced: ", listed, count);
    SayFirst(differing, "outputs differ", [&](int i) {
      Say(names_.OutputName(i), " is produced as ",
          text_.Format(outputs[i].dist_attr), ", not ",
          text_.Format(asked[i].dist_attr), ", because ",
          WhyItDiffers(signature_.outputs[i], asked[i].dist_attr,
                       outputs[i].dist_attr));
    });
  }

  void DescribeCost() {
    const Cost& cost = choice_.priced.cost;
    if (cost.collectives == 0) {
      Say("Nothing is sent, and the kernel takes ", Time(cost.compute_seconds));
      return;
    }
    Say("In all it takes ", Time(cost.seconds()), ": ",
        Time(cost.communication_seconds), " to send ", Bytes(cost.bytes_sent),
        " in ", cost.collectives,
        cost.collectives == 1 ? " collective" : " collectives", ", and ",
        Time(cost.compute_seconds), " in the kernel");
  }

  const Choice& choice_;
  const Signature& signature_;
  const PlacementText& text_;
  const SignatureText names_;
  std::array<FactorId, kMaxMeshRank.value> cut_factor_;  // By mesh dim.
  std::vector<std::string> lines_;
};

}  // namespace

std::string Explain(const Choice& choice, const PlacementText& text) {
  return Explainer(choice, text).Run();
}

}  // namespace shardplan
