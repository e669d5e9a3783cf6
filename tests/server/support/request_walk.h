// A random walk among the requests for one op, led by the server's answers.
//
// Random requests alone would rarely pass a rule's first check. So an accepted
// request is mutated, and a refused one is repaired where its error points.
// That also carries an extreme size or attribute through to the other operands.
#ifndef SHARDPLAN_TESTS_SERVER_SUPPORT_REQUEST_WALK_H_
#define SHARDPLAN_TESTS_SERVER_SUPPORT_REQUEST_WALK_H_

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <random>
#include <string>

#include "absl/strings/string_view.h"
#include "shardplan/v1/catalog.pb.h"
#include "shardplan/v1/graph.pb.h"
#include "shardplan/v1/inference.pb.h"

namespace shardplan {

class RequestWalk {
 public:
  // `custom`, if given, defines the op and goes into each request.
  RequestWalk(v1::ListRulesResponse::Rule rule, uint64_t seed,
              const std::optional<v1::CustomRule>& custom = std::nullopt);

  const v1::InferSpmdRequest& request() const { return request_; }
  // Moves on, given the outcome of request().
  void Step(const v1::BatchInferSpmdResponse::Result& result);

 private:
  int Below(int count) { return static_cast<int>(random_() % count); }
  bool OneIn(int count) { return Below(count) == 0; }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }

  // An extreme value is drawn only if `wild`.
  int64_t DrawSize(bool wild);
  double DrawInteger(bool wild);
  void DrawShape(int rank, v1::TensorSpec& tensor);
  void DrawAttr(const v1::ListRulesResponse::Attr& attr, bool wild);
  void DrawAnyAttr(bool wild);
  void DrawPlacement(v1::TensorSpec& tensor);

  void Restart();
  // Gives up on repairs, and goes back to the accepted request if there is one.
  void Backtrack();
  void Mutate();
  void MutateTensor(v1::TensorSpec& tensor);
  void Repair(absl::string_view error);
  void RepairShape(absl::string_view need, v1::TensorSpec& tensor);
  void DrawMeshAndPlacements();

  v1::ListRulesResponse::Rule rule_;
  std::mt19937_64 random_;
  v1::InferSpmdRequest request_;
  // The latest request that was accepted, and its answer.
  std::optional<v1::InferSpmdRequest> accepted_;
  v1::InferSpmdResponse answer_;
  int refusals_in_a_row_ = 0;
};

// A graph that calls the op on parameters, some of them pinned, and has the sum
// of its first result for a loss.
v1::PlanGraphRequest AsTrainingStep(const v1::InferSpmdRequest& call,
                                    const v1::InferSpmdResponse& answer);

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_SERVER_SUPPORT_REQUEST_WALK_H_
