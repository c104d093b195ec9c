"""Realistic texts that contain a secret at `<V>`, and seeded generators for its value."""

import random
import string

ALPHANUMERIC = string.ascii_letters + string.digits
SYMBOLS = "!@#$%^&*()-_=+[]{};:,.<>?/|~"

# The value may contain any symbol.
PASSWORD_FORMS = (
    r"""
DB_PASSWORD_PROD=<V>
export PGPASSWORD=<V>
export SMTP_PASS='<V>'
MYSQL_PWD=<V> mysql -h db
set ADMIN_PW=<V>
$env:SQL_PASSWORD = "<V>"
ENV REDIS_PASSWORD <V>
ARG NPM_TOKEN=<V>
DB_PASS ?= <V>
docker run -e POSTGRES_PASSWORD=<V> postgres:18
os.environ["DB_PASSWORD"] = "<V>"
os.environ.setdefault("DB_PASSWORD", "<V>")
os.getenv('APP_SECRET', '<V>')
process.env.JWT_SECRET = '<V>';
const secret = process.env.JWT_SECRET || "<V>";
ENV['SECRET_TOKEN'] ||= '<V>'
config[:password] = "<V>"
'password' => '<V>',
define('DB_PASSWORD', '<V>');
password: str = "<V>"
const dbPassword: string = "<V>";
dbPass := "<V>"
var adminPassword string = "<V>"
dataSource.setPassword("<V>");
connect(host="db", passwd="<V>", port=3306)
if password == "<V>":
#define WIFI_PASSWORD "<V>"
SECRET_KEY = b'<V>'
requests.get(url, auth=("deploy", "<V>"))
HTTPBasicAuth('deploy', '<V>')
{"user":"app","password":"<V>","port":5432}
{\"clientSecret\": \"<V>\"}
{"name": "DB_PASSWORD", "value": "<V>"}
db:¶  password: <V>¶  port: 1
password:¶  <V>
client_secret: |¶  <V>¶next: 1
- name: DB_PASSWORD¶  value: <V>
passphrase = '''<V>'''
spring.datasource.password=<V>
[client]¶password = <V>
<password><V></password>
<wsse:Password Type="PasswordText"><V></wsse:Password>
<add key="SmtpPassword" value="<V>" />
<Resource username="app" password="<V>"/>
deploy --password <V> --verbose
deploy --db-password=<V>
java -Djavax.net.ssl.keyStorePassword=<V> -jar app.jar
keytool -list -storepass <V>
openssl rsa -passin pass:<V> -in key.pem
kubectl create secret generic db --from-literal=password=<V>
helm install app --set auth.rootPassword=<V>
the password is <V>
The password for the staging database is <V> until Friday
I changed the password to <V>
use password <V> to log in
**Password:** <V>
Password: `<V>`
| password | <V> |
my passphrase was "<V>"
login: admin / pw: <V>
credentials: admin:<V>
curl -u deploy:<V> https://example.com
curl --user 'deploy:<V>' https://example.com
curl -sS \¶  -u deploy:<V> https://example.com
mysql -u root -p<V> shop
mysqldump -uroot -p'<V>' shop
sshpass -p <V> ssh host
docker login -u ci -p <V> registry.example.com
redis-cli -h cache -a <V> ping
sqlcmd -S db -U sa -P <V>
mongosh -u admin -p <V>
ldapsearch -D cn=admin -w <V>
htpasswd -b .htpasswd admin <V>
echo '<V>' | docker login -u ci --password-stdin
echo '<V>' | sudo -S reboot
ConvertTo-SecureString "<V>" -AsPlainText
gh secret set DEPLOY_TOKEN --body "<V>"
aws configure set aws_secret_access_key <V>
CREATE USER app IDENTIFIED BY '<V>';
ALTER ROLE app WITH PASSWORD '<V>';
requirepass <V>
machine example.com login deploy password <V>
machine example.com¶  login deploy¶  password <V>
db.example.com:5432:shop:app:<V>
host=db user=app password=<V> dbname=shop
Server=db;User Id=sa;Password=<V>;Encrypt=true
postgres://app:<V>@db.example.com:5432/shop
redis://:<V>@cache:6379/0
psk="<V>"
""".strip()
    .replace("¶", "\0")
    .split("\n")
)

# The value is alphanumeric or hexadecimal.
TOKEN_FORMS = r"""
Authorization: <V>
Authorization: Bearer <V>
Proxy-Authorization: Basic <V>
authorization: ApiKey <V>
curl -H "Authorization: Token <V>" https://example.com
curl -H 'X-Api-Key: <V>' https://example.com
headers["Authorization"] = "Bearer <V>"
PRIVATE-TOKEN: <V>
Ocp-Apim-Subscription-Key: <V>
x-auth-token: <V>
Cookie: theme=dark; sid=<V>; lang=en
Cookie: a=1; b=2; _app=<V>
Set-Cookie: id=<V>; Path=/; HttpOnly
curl -b 'theme=dark; app=<V>' https://example.com
{"Cookie": "theme=dark; app=<V>"}
https://<V>@git.example.com/org/app.git
https://<V>:x-oauth-basic@git.example.com/org/app.git
https://example.com/v1?page=2&access_token=<V>&sort=up
https://example.com/v1?key=<V>
https://example.com/callback?code=<V>&state=1
https://example.com/blob?sv=2024&sig=<V>
https://example.com/#id_token=<V>
jdbc:mysql://db/shop?user=app&password=<V>
app:<V>@tcp(db:3306)/shop
AccountName=logs;AccountKey=<V>;EndpointSuffix=core.windows.net
//registry.example.com/:_authToken=<V>
DATADOG_APP_KEY=<V>
STRIPE_KEY=<V>
SECRET_KEY_BASE=<V>
GITHUB_PAT=<V>
AUTH_SALT="<V>"
apiKey: '<V>',
webhook_secret_v2 = "<V>"
the API key is <V>
here is my token: <V>
Use the token <V> for staging
vault login <V>
tool --api-key <V>
sessionid=<V>
""".strip().split("\n")

PASSWORD_FORMS = [form.replace("\0", "\n") for form in PASSWORD_FORMS]

# Commands, calls and prose, in many of which no name is bound to the value.
CREDENTIAL_FORMS = [
    form.replace("¶", "\n")
    for form in r"""
mysqldump -h db.internal -u backup -p<V> orders > orders.sql
sshpass -p <V> ssh deploy@bastion
docker login registry.example.com -u ci -p <V>
echo <V> | docker login ghcr.io -u bot --password-stdin
ALTER ROLE reporting WITH ENCRYPTED PASSWORD '<V>';
CREATE USER 'app'@'%' IDENTIFIED WITH mysql_native_password BY '<V>';
sqlplus scott/<V>@orcl
sqlcmd -S localhost -U sa -P '<V>' -Q "select 1"
keytool -list -keystore release.jks -storepass <V>
openssl pkcs12 -in cert.p12 -passin pass:<V> -nodes
ldapsearch -x -D cn=admin,dc=corp -w <V> -b dc=corp
htpasswd -bc .htpasswd admin <V>
echo "deploy:<V>" | sudo chpasswd
echo '<V>' | sudo -S systemctl restart nginx
unzip -P <V> export.zip
smbclient //files/share -U alice%<V>
net use Z: \\files\share /user:alice <V>
$pw = ConvertTo-SecureString "<V>" -AsPlainText -Force
requests.get(url, auth=("svc_reports", "<V>"))
smtp.login("alerts@example.com", "<V>")
DriverManager.getConnection("jdbc:postgresql://db/app", "app", "<V>");
new NetworkCredential("svc", "<V>")
req.SetBasicAuth("admin", "<V>")
await page.fill('#password', '<V>')
await page.getByLabel('Password').fill('<V>');
cy.get('input[name=password]').type('<V>')
define( 'DB_PASSWORD', '<V>' );
<property name="hibernate.connection.password"><V></property>
- name: POSTGRES_PASSWORD¶  value: "<V>"
{"ParameterKey": "DBPassword", "ParameterValue": "<V>"}
variable "db_password" {¶  type = string¶  default = "<V>"¶}
password = os.getenv("DB_PASS", "<V>")
const secret = process.env.SESSION_SECRET ?? '<V>';
POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-<V>}
db.internal:5432:orders:app:<V>
machine api.example.com login ci password <V>
app:<V>@tcp(10.0.0.4:3306)/orders
aws ssm put-parameter --name /prod/db/password --type SecureString --value <V>
kubectl create secret generic db --from-literal=pw=<V>
git config --global github.token <V>
the staging password is <V>, please don't commit it
Use admin / <V> to log in to Grafana
I changed the password to <V> yesterday
| staging | admin | password | <V> |
**Password:** `<V>`
Passwort: <V>
密码：<V>
private static final String API_KEY = "<V>";
let password: &str = "<V>";
config :app, Repo, password: "<V>"
Environment="SMTP_PASS=<V>"
ENV NPM_AUTH <V>
password: |¶  <V>
--- a/.env¶-MAIL_PW=<V>
{\"client_secret\":\"<V>\",\"grant_type\":\"client_credentials\"}
mongosh --host db -u root -p <V> --authenticationDatabase admin
rabbitmqctl add_user worker <V>
az login --service-principal -u 1234 -p <V> --tenant corp
vault login <V>
gpg --batch --passphrase <V> -d backup.gpg
7z x -p<V> dump.7z
ipmitool -I lanplus -H bmc1 -U root -P <V> power status
mosquitto_pub -h broker -u sensor -P <V> -t temp -m 20
nmcli dev wifi connect Office password <V>
security unlock-keychain -p <V> build.keychain
lftp -u deploy,<V> ftp.example.com
ftp.login(user="deploy", passwd="<V>")
user.set_password("<V>")
new PDO("mysql:host=db;dbname=app", "root", "<V>");
mysqli_connect("localhost", "root", "<V>", "shop");
HTTPBasicAuth('jenkins', '<V>')
jwt.sign(payload, "<V>", { expiresIn: "1h" })
driver.find_element(By.ID, "password").send_keys("<V>")
props.setProperty("mail.password", "<V>");
storePassword '<V>'
<input type="password" value="<V>">
set -x GITHUB_TOKEN <V>
setx API_TOKEN "<V>"
SECRET_KEY = env.str("SECRET_KEY", default="<V>")
Server=db;Database=app;Uid=sa;Pwd=<V>;
:password => '<V>',
(def db-password "<V>")
dotnet user-secrets set "Db:Password" "<V>"
az keyvault secret set --vault-name kv --name db --value <V>
echo -n "<V>" | gcloud secrets create db --data-file=-
my password for the VPN is "<V>"
creds are admin:<V>
log in with the password <V> and retry
A temporary password is generated for root@localhost: <V>
contraseña: <V>
パスワード: <V>
wpa-psk <V>
snmpwalk -v2c -c <V> switch1
""".strip().split("\n")
]


def generate_value(generator: random.Random, alphabet: str, length: int) -> str:
    return "".join(generator.choices(alphabet, k=length))


def is_leaked(value: str, form: str, output: str) -> bool:
    """Return whether `output` contains 4 consecutive characters of `value` that are not part of `form`."""
    substrings = (value[index : index + 4] for index in range(len(value) - 3))
    return any(substring in output and substring not in form + "[secret]" for substring in substrings)
