#include "files.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <random>
#include <system_error>
#include <utility>

#include "errors.h"

namespace trainexport {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLargestWrite = size_t{1} << 30;

[[noreturn]] void throw_errno() { throw std::system_error(errno, std::generic_category()); }

class Descriptor {
 public:
  Descriptor(const fs::path& path, int flags) : number_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (is_open()) close(number_);
  }

  bool is_open() const { return number_ >= 0; }
  int number() const { return number_; }

 private:
  int number_;
};

void write_new_file(const fs::path& path, const std::vector<std::string_view>& parts) {
  const Descriptor file(path, O_WRONLY | O_CREAT | O_EXCL);
  if (!file.is_open()) throw_errno();
  for (std::string_view rest : parts) {
    while (!rest.empty()) {
      const ssize_t written = write(file.number(), rest.data(), std::min(rest.size(), kLargestWrite));
      if (written < 0 && errno != EINTR) throw_errno();
      rest.remove_prefix(std::max<ssize_t>(written, 0));
    }
  }
  // Some file systems cannot sync. Any other error means that the data may not have arrived.
  if (fsync(file.number()) != 0 && errno != EINVAL && errno != ENOSYS && errno != ENOTSUP) throw_errno();
}

// The name of a partial file has its writer's process id after the prefix.
void remove_abandoned(const fs::path& folder, const std::string& prefix) {
  std::error_code ignored;  // a folder may take files and yet not be listed
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    pid_t writer = 0;
    if (starts_with(name, prefix)) std::from_chars(name.data() + prefix.size(), name.data() + name.size(), writer);
    if (writer > 0 && kill(writer, 0) != 0 && errno == ESRCH) fs::remove(entry.path(), ignored);
  }
}

void check_destination(const fs::path& path) {
  if (fs::is_directory(path) || !path.has_filename()) {
    throw InputError("Expected the path of a file to write, and " + path.string() + " is a folder.");
  }
  const bool has_artifacts_name = path.filename() == "weights.safetensors" || path.filename() == "manifest.json";
  if (has_artifacts_name && fs::exists(path.parent_path() / "manifest.json")) {
    throw InputError(path.string() +
                     " is part of an artifact, which writing there would destroy. Choose another path.");
  }
}

}  // namespace

MappedFile::MappedFile(const std::string& path) : path_(path) {
  const Descriptor file(path, O_RDONLY | O_NONBLOCK);  // a pipe must not make it wait
  struct stat status {};
  try {
    if (!file.is_open() && errno != ENOENT) throw_errno();
    if (!file.is_open() || fstat(file.number(), &status) != 0 || !S_ISREG(status.st_mode)) {
      throw ArtifactError(path + " does not exist or is not a file.");
    }
    size_ = static_cast<size_t>(status.st_size);
    if (size_ && (start_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number(), 0)) == MAP_FAILED) throw_errno();
  } catch (const std::system_error& error) {
    throw ArtifactError("Cannot read " + path + ": " + error.code().message() + ".");
  }
}

MappedFile::MappedFile(MappedFile&& other) noexcept
    : path_(std::move(other.path_)), start_(other.start_), size_(std::exchange(other.size_, 0)) {}

MappedFile::~MappedFile() {
  if (size_) munmap(start_, size_);
}

void MappedFile::release_pages() const {
  if (size_) madvise(start_, size_, MADV_DONTNEED);
}

void replace_file(const std::string& path, const std::vector<std::string_view>& parts) {
  fs::path partial;
  try {
    check_destination(path);
    const fs::path destination = fs::weakly_canonical(fs::absolute(path));
    const fs::path folder = destination.parent_path();
    const std::string prefix = "." + destination.filename().string().substr(0, 100) + ".partial-";
    fs::create_directories(folder);
    remove_abandoned(folder, prefix);
    partial = folder / (prefix + std::to_string(getpid()) + "-" + std::to_string(std::random_device()()));
    write_new_file(partial, parts);
    fs::rename(partial, destination);
    const Descriptor listing(folder, O_RDONLY);
    if (listing.is_open()) fsync(listing.number());  // many file systems refuse this, and the file is whole without it
  } catch (const std::system_error& error) {
    std::error_code ignored;
    fs::remove(partial, ignored);
    throw ArtifactError("Cannot write " + path + ": " + error.code().message() +
                        ". What was there before is unchanged.");
  }
}

}  // namespace trainexport
