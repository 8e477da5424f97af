import java.io.ByteArrayOutputStream;
import java.io.File;
import java.io.FileNotFoundException;
import java.io.IOException;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.StandardCopyOption;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FSDataInputStream;
import org.apache.hadoop.fs.FSDataOutputStream;
import org.apache.hadoop.fs.FileAlreadyExistsException;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.fs.RawLocalFileSystem;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.util.Progressable;

/**
 * bucket://NAME/key, stored in the local directory ROOT/NAME, with S3AFileSystem's semantics.
 *
 * <p>A file becomes visible atomically when its stream closes. A directory's modification time is
 * the current time (0 in a bucket whose name starts with "undated"). A rename copies every file in
 * key order and then deletes the sources; it throws if the destination is a file, and returns false
 * if it is a non-empty directory.
 */
public class ObjectStore extends FileSystem {
  private static int writeCount, failingWriteIndex = -1;
  private static boolean isFailurePermanent;

  /** Fails the write after the next `count`, and all later writes if `isPermanent`. */
  public static synchronized void failAfter(int count, boolean isPermanent) {
    writeCount = 0;
    failingWriteIndex = count;
    isFailurePermanent = isPermanent;
  }

  /** Stops fault injection, and returns whether a write has failed. */
  public static synchronized boolean clearFaults() {
    boolean hasFailed = failingWriteIndex >= 0 && writeCount > failingWriteIndex;
    failingWriteIndex = -1;
    return hasFailed;
  }

  private static synchronized void recordWrite() throws IOException {
    int writeIndex = writeCount++;
    boolean isAffected =
        isFailurePermanent ? writeIndex >= failingWriteIndex : writeIndex == failingWriteIndex;
    if (failingWriteIndex >= 0 && isAffected) {
      throw new IOException("503 Slow Down");
    }
  }

  private final RawLocalFileSystem localFileSystem = new RawLocalFileSystem();
  private URI uri;
  private File root;

  @Override
  public void initialize(URI name, Configuration conf) throws IOException {
    super.initialize(name, conf);
    setConf(conf);
    localFileSystem.initialize(URI.create("file:///"), conf);
    uri = URI.create("bucket://" + name.getAuthority());
    root = new File(conf.get("fs.bucket.root"), name.getAuthority());
    root.mkdirs();
  }

  private File toLocalFile(Path path) {
    return new File(root, makeQualified(path).toUri().getPath());
  }

  private Path toBucketPath(File file) {
    return new Path(uri + "/" + root.toPath().relativize(file.toPath()));
  }

  /** Returns the files at or under `ancestor`, in key order. */
  private static List<File> listFilesRecursively(File ancestor) {
    List<File> files = new ArrayList<>();
    File[] children = ancestor.listFiles();
    if (children != null) {
      Arrays.sort(children);
      for (File child : children) files.addAll(listFilesRecursively(child));
    } else if (ancestor.isFile()) {
      files.add(ancestor);
    }
    return files;
  }

  private void putObject(File target, byte[] bytes) throws IOException {
    recordWrite();
    java.nio.file.Path upload = Files.createTempFile(root.getParentFile().toPath(), "put", "");
    Files.write(upload, bytes);
    target.getParentFile().mkdirs();
    Files.move(upload, target.toPath(), StandardCopyOption.ATOMIC_MOVE);
  }

  private void deleteRecursively(File ancestor) throws IOException {
    File[] children = ancestor.listFiles();
    if (children == null) {
      recordWrite();
    } else {
      Arrays.sort(children);
      for (File child : children) deleteRecursively(child);
    }
    ancestor.delete();
  }

  @Override
  public FSDataOutputStream create(
      Path path, FsPermission mode, boolean overwrite, int buffer, short replication, long block,
      Progressable progress) throws IOException {
    File target = toLocalFile(path);
    if (target.isDirectory() || (target.exists() && !overwrite)) {
      throw new FileAlreadyExistsException(path + " already exists");
    }
    ByteArrayOutputStream bytes =
        new ByteArrayOutputStream() {
          private boolean closed;

          @Override
          public void close() throws IOException {
            if (!closed) {
              closed = true;
              putObject(target, toByteArray());
            }
          }
        };
    return new FSDataOutputStream(bytes, null);
  }

  @Override
  public boolean rename(Path source, Path destination) throws IOException {
    File from = toLocalFile(source), to = toLocalFile(destination);
    if (from.equals(root) || to.equals(root)) return false;
    boolean isDirectory = getFileStatus(source).isDirectory();
    if (from.equals(to)) return !isDirectory;
    if (to.isFile()) {
      throw new FileAlreadyExistsException(
          "Failed to rename " + source + " to " + destination + "; destination file exists");
    }
    if (isDirectory && to.isDirectory() && to.list().length > 0) return false;
    if (!isDirectory && to.isDirectory()) to = new File(to, from.getName());
    for (File key : listFilesRecursively(from)) {
      File copy = to.toPath().resolve(from.toPath().relativize(key.toPath())).toFile();
      putObject(copy, Files.readAllBytes(key.toPath()));
    }
    if (isDirectory) to.mkdirs();
    deleteRecursively(from);
    return true;
  }

  @Override
  public boolean delete(Path path, boolean recursive) throws IOException {
    File ancestor = toLocalFile(path);
    if (!ancestor.exists() || ancestor.equals(root)) return false;
    if (!recursive && ancestor.isDirectory() && ancestor.list().length > 0) {
      throw new IOException(path + " is not empty");
    }
    deleteRecursively(ancestor);
    return true;
  }

  @Override
  public FileStatus getFileStatus(Path path) throws IOException {
    File file = toLocalFile(path);
    if (file.isDirectory()) {
      long time = uri.getAuthority().startsWith("undated") ? 0 : System.currentTimeMillis();
      return new FileStatus(0, true, 1, 0, time, makeQualified(path));
    }
    long size = file.length(), time = file.lastModified();
    if (!file.isFile()) throw new FileNotFoundException("No such file or directory: " + path);
    return new FileStatus(size, false, 1, 32 << 20, time, makeQualified(path));
  }

  @Override
  public FileStatus[] listStatus(Path path) throws IOException {
    File[] children = toLocalFile(path).listFiles();
    if (children == null) return new FileStatus[] {getFileStatus(path)};
    List<FileStatus> statuses = new ArrayList<>();
    for (File child : children) {
      try {
        statuses.add(getFileStatus(toBucketPath(child)));
      } catch (FileNotFoundException ignored) {
        // The file was deleted concurrently, so the listing omits it.
      }
    }
    return statuses.toArray(new FileStatus[0]);
  }

  @Override
  public FSDataInputStream open(Path path, int buffer) throws IOException {
    return localFileSystem.open(new Path(toLocalFile(path).toURI()), buffer);
  }

  @Override
  public FSDataOutputStream append(Path path, int buffer, Progressable progress) {
    throw new UnsupportedOperationException("Append is not supported");
  }

  @Override
  public boolean mkdirs(Path path, FsPermission mode) {
    return toLocalFile(path).mkdirs() || toLocalFile(path).isDirectory();
  }

  @Override
  public boolean hasPathCapability(Path path, String capability) {
    return capability.equals("fs.capability.outputstream.abortable");
  }

  @Override
  public URI getUri() {
    return uri;
  }

  @Override
  public Path getWorkingDirectory() {
    return new Path(uri + "/user/me");
  }

  @Override
  public void setWorkingDirectory(Path path) {}
}
