#include "tests/core/solver/order.h"

#include <set>
#include <tuple>

namespace shardplan::solver {
namespace {

// Greedily takes the node that adds least to the open ones.
class Orderer {
 public:
  Orderer(int nodes, const std::vector<std::pair<int, int>>& edges)
      : waiting_(nodes), nodes_(nodes) {
    for (const auto& [a, b] : edges) {
      waiting_[a].insert(b);
      waiting_[b].insert(a);
    }
    for (int node = 0; node < nodes; ++node) Enqueue(node);
  }

  std::vector<int> Run() && {
    std::vector<int> order;
    while (!queue_.empty()) {
      order.push_back(std::get<4>(queue_.extract(queue_.begin()).value()));
      Place(order.back());
    }
    return order;
  }

 private:
  using Rank = std::tuple<bool, int, int, int, int>;
  struct Node {
    std::vector<int> placed;  // Its neighbours that are.
    int closes = 0;           // How many of those wait only for it.
    Rank rank;
  };

  void Enqueue(int id) {
    Node& node = nodes_[id];
    const auto placed = static_cast<int>(node.placed.size());
    const auto waiting = static_cast<int>(waiting_[id].size());
    // A new component starts at its busiest node.
    node.rank = {placed == 0, static_cast<int>(waiting > 0) - node.closes,
                 -placed, placed == 0 ? -waiting : waiting, id};
    queue_.insert(node.rank);
  }

  void Requeue(int id) {
    queue_.erase(nodes_[id].rank);
    Enqueue(id);
  }

  void NoteIfNearlyClosed(int placed) {
    if (waiting_[placed].size() != 1) return;
    const int last = *waiting_[placed].begin();
    ++nodes_[last].closes;
    Requeue(last);
  }

  void Place(int id) {
    for (const int neighbour : waiting_[id]) {
      waiting_[neighbour].erase(id);
      nodes_[neighbour].placed.push_back(id);
      Requeue(neighbour);
    }
    NoteIfNearlyClosed(id);
    for (const int neighbour : nodes_[id].placed) {
      waiting_[neighbour].erase(id);
      NoteIfNearlyClosed(neighbour);
    }
  }

  std::vector<std::set<int>> waiting_;  // By node: its unplaced neighbours.
  std::vector<Node> nodes_;
  std::set<Rank> queue_;
};

}  // namespace

std::vector<int> NarrowOrder(int nodes,
                             const std::vector<std::pair<int, int>>& edges) {
  return Orderer(nodes, edges).Run();
}

}  // namespace shardplan::solver
