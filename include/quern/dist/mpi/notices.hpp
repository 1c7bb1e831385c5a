// How the ranks of a failing job tell each other why.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "quern/dist/mpi/calls.hpp"

namespace quern {

/// Why a job ended, as the ranks that could still talk agree.
struct JobFailure {
  int rank = 0;           ///< the one whose error it is, and which should report it
  std::string message{};  ///< names that rank, unless all had the same error
  bool is_input_error = false;
  std::vector<int> silent_ranks{};  ///< frozen, dead or busy: they will not end by themselves
};

namespace detail {

class MpiNotices {
 public:
  /// In the order in which they explain a failure: lost contact may follow from an error, and an echo always does.
  enum class Kind : std::uint8_t { input_error, error, lost_contact, echo };

  MpiNotices(MPI_Comm comm, int rank, int size) : comm_(comm), rank_(rank), size_(size) {}

  void send(Kind kind, std::string_view text) {
    const auto [entry, is_new] = notices_.emplace(rank_, static_cast<char>(kind) + std::string(text));
    for (int other = 0; other < size_ && is_new; ++other) {
      if (other == rank_) continue;
      check_mpi(MPI_Isend(entry->second.data(), mpi_count(std::ssize(entry->second)), MPI_CHAR, other, notice_tag,
                          comm_, sends_.add()));
    }
  }

  /// Takes in those that have arrived.
  void receive() {
    for (MPI_Status status; arrived(status);) {
      int length = 0;
      check_mpi(MPI_Get_count(&status, MPI_CHAR, &length));
      std::string notice(length, '\0');
      check_mpi(MPI_Recv(notice.data(), length, MPI_CHAR, status.MPI_SOURCE, notice_tag, comm_, MPI_STATUS_IGNORE));
      notices_.emplace(status.MPI_SOURCE, std::move(notice));
    }
  }

  /// Whether any rank has told of a failure of its own.
  bool has_cause() const {
    return std::any_of(notices_.begin(), notices_.end(),
                       [](const auto& at) { return kind_of(at.second) != Kind::echo; });
  }
  bool heard_all() { return std::ssize(notices_) == size_ && sends_.finished(); }

  /// There must be a notice.
  JobFailure failure() const {
    const auto& [rank, notice] = *std::min_element(notices_.begin(), notices_.end(), [](const auto& a, const auto& b) {
      return kind_of(a.second) < kind_of(b.second);
    });
    JobFailure failure{rank, notice.substr(1), kind_of(notice) == Kind::input_error};
    bool unanimous = true;
    for (int other = 0; other < size_; ++other) {
      const auto found = notices_.find(other);
      if (found == notices_.end()) failure.silent_ranks.push_back(other);
      unanimous = unanimous && found != notices_.end() && found->second == notice;
    }
    if (!unanimous) failure.message = message("rank ", rank, ": ", failure.message);
    return failure;
  }

 private:
  static Kind kind_of(const std::string& notice) { return static_cast<Kind>(notice.at(0)); }

  bool arrived(MPI_Status& status) const {
    int found = 0;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, notice_tag, comm_, &found, &status));
    return found != 0;
  }

  MPI_Comm comm_;
  int rank_, size_;
  std::map<int, std::string> notices_;  // by rank: a Kind, and the text
  MpiRequests sends_;
};

}  // namespace detail
}  // namespace quern
